"""Typed calls, the adapters of the attention op, and gradients that meet an argument which they do not know."""

from dataclasses import MISSING, FrozenInstanceError

import pytest
import torch

from fusedops.ops.attention.calls import AttentionCall, PlanCall
from fusedops.ops.call import DECLARED, Call, Operand
from fusedops.ops.norm.calls import NormCall
from tests.arguments import NEW, give_new_argument, mark_for
from tests.ops.samples import op, samples


@pytest.mark.parametrize(
    ("base", "annotations", "defaults", "wrong"),
    [
        (PlanCall, {}, {}, "bias, centered"),
        (NormCall, {"gain": Operand}, {}, "gain"),
        (NormCall, {"eps": int}, {}, "eps"),
        (NormCall, {"weight": Operand}, {}, "weight"),
        (NormCall, {"dropout_p": float}, {"dropout_p": 0.5}, "dropout_p"),
    ],
)
def test_a_declaration_must_match_its_schema(base, annotations, defaults, wrong):
    with pytest.raises(ImportError, match=f"Stale and the schema of _norm differ in {wrong}"):
        type("Stale", (base,), {"__annotations__": annotations, **defaults}, op="_norm")


def test_a_call_is_frozen_and_takes_names_only():
    call = PlanCall(mask=torch.ones(1))
    with pytest.raises(FrozenInstanceError):
        call.mask = None
    with pytest.raises(TypeError):
        PlanCall(torch.ones(1))
    with pytest.raises(TypeError, match="has no argument musk"):
        call.replace(musk=None)


@pytest.mark.parametrize("name", ["attention", "attention_varlen", "_attention", "_packed_attention"])
def test_an_adapter_gives_what_the_attention_op_does(device, name):
    call = DECLARED[op(name)](**samples(device)[name]).replace(scale=0.3, softcap=2.0)
    result, lse, log_sums = call.to(AttentionCall).run()
    assert torch.equal(call.run(), result) and lse is log_sums is None


@pytest.mark.parametrize("form", ["attention", "attention_varlen", "_packed_attention"])
def test_the_released_training_ops_give_what_the_attention_op_does(device, form):
    drops = {"dropout_p": 0.2, "seed": torch.ones(1, dtype=torch.int64, device=device)}
    call = DECLARED[op(form)](**samples(device)[form]).to(AttentionCall, scale=0.3, softcap=2.0, **drops)
    renamed = {"cu_seqlens_q": "query_offsets", "max_seqlen_q": "max_queries", "offsets": "query_offsets"}
    renamed |= {"cu_seqlens_k": "key_offsets", "max_seqlen_k": "max_keys", "padded_length": "max_queries"}
    out, _, log_sums = call.replace(with_log_sums=True).run()
    torch.testing.assert_close(
        call.to(DECLARED[op("_attention_forward")], renamed).run(), (out, log_sums), rtol=0, atol=0
    )
    more = {"d_out": torch.randn_like(out), "out": out, "log_sums": log_sums, "for_biases": False}
    released = call.to(DECLARED[op("_attention_backward")], renamed, **more, reproducible=True).run()
    torch.testing.assert_close(
        released,
        call.to(DECLARED[op("_flash_attention_backward")], **more, deterministic=True).run()[:4],
        rtol=0,
        atol=0,
    )


DIFFERENTIABLE = [kind for kind in DECLARED.values() if kind.gradient or kind.with_gradient is not Call.with_gradient]


def sample_call(kind):
    sample = samples("cpu", torch.float32)[kind.op_name]
    call = kind(**sample)
    fixed = ("cos", "sin") if kind.op_name == "_linear_rotary" else ()
    learned = {name: x for name, x in call.tensors().items() if x.is_floating_point() and name not in fixed}
    return call.replace(**{name: x.detach().requires_grad_() for name, x in learned.items()})


@pytest.mark.parametrize("kind", DIFFERENTIABLE, ids=lambda kind: kind.op_name)
def test_gradients(monkeypatch, kind):
    call = sample_call(kind)
    if kind.gradient:
        call = call.replace(
            **{name: kind.defaults[name] for name in kind.defaults if name not in kind.gradient.understands}
        )
        assert MISSING not in call.arguments()
        for name in kind.defaults.keys() - kind.gradient.understands:
            mark = mark_for(kind, name)
            with pytest.raises(NotImplementedError, match=f"{kind.op_name}: `{name}` is set"):
                call.replace(**{name: torch.ones(1) if mark is None else mark}).with_gradient()

    results = call.with_gradient()
    results = [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]
    learned = [x for x in call.tensors().values() if x.requires_grad]
    gradients = torch.autograd.grad(sum((x * torch.randn_like(x)).sum() for x in results), learned)
    assert all(gradient.any() for gradient in gradients)

    give_new_argument(monkeypatch, kind)
    with pytest.raises(NotImplementedError, match=f"`{NEW}` is set"):
        call.with_gradient()


def test_a_gradient_that_forgets_an_argument_raises(monkeypatch):
    kind = DECLARED[torch.ops.fusedops._norm.default]
    whole = kind.gradient.backward
    monkeypatch.setattr(kind.gradient, "backward", lambda *args: {k: x for k, x in whole(*args).items() if k != "bias"})
    with pytest.raises(NotImplementedError, match="`bias`"):
        sample_call(kind).with_gradient().sum().backward()
