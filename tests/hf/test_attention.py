"""`attn_implementation="fusedops"`, beside each model's eager attention."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from transformers import masking_utils

import fusedops.hf
from fusedops.hf.compact_mask import CompactMask
from fusedops.hf.masks import make_mask
from sweep import registered
from tests.accuracy import assert_accurate, gradients, widen
from tests.optimize.harness import HEADS, assert_same_generation, prompts
from tests.rewrite.harness import Rewritten
from tests.rewrite.models import LAYERS, batch, build, exact_twin, inputs_for
from tests.tensors import need_attention, offsets
from tests.training.harness import assert_trains_like_eager, labelled, step

DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "gemma4_text"]


@pytest.fixture(autouse=True)
def fresh(device):
    need_attention(device, torch.float32)
    torch.compiler.reset()


def pair(name, device, dtype=torch.float32, **options):
    """Ours, and an eager one."""
    models = [build(name, device, dtype, attn_implementation=each, **options) for each in ("fusedops", "eager")]
    models[0].load_state_dict(models[1].state_dict())
    return models


def real_rows(model, inputs):
    """A padded token may see no key. It then gets zeros, as under sdpa."""
    output, mask = model(**inputs)[0], inputs.get("attention_mask")
    return output[mask.bool()] if mask is not None and mask.shape == output.shape[:2] else output


def assert_like_eager(run, eager, inputs):
    twin = exact_twin(eager)
    wide = {name: x.to(twin.dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
    assert_accurate(real_rows(run, inputs), real_rows(eager, inputs), real_rows(twin, wide))


@pytest.fixture
def no_dense_mask(monkeypatch):
    def fail(*_, **__):
        raise AssertionError("a dense mask was built")

    monkeypatch.setattr(CompactMask, "built", fail)
    monkeypatch.setattr(masking_utils, "sdpa_mask", fail)


def test_importing_it_is_enough():
    program = "import fusedops.hf, transformers as hf; assert 'fusedops' in hf.AttentionInterface().valid_keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert", "vit", "gpt2", "t5", "whisper"])
@torch.no_grad()
def test_models(request, device, name, padded):
    need_attention(device, torch.bfloat16)
    ours, eager = pair(name, device, torch.bfloat16)
    inputs = inputs_for(ours, padded=padded)
    assert_like_eager(ours, eager, inputs)
    request.getfixturevalue("no_dense_mask")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours(**inputs)
    names = [event.name for event in profile.events()]
    assert names.count("fusedops::_flash_attention") >= LAYERS and names.count("fusedops::_attention_plan") <= 3


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*DECODERS, "t5"])
def test_generate(device, name, cache):
    sizes = {"decoder_start_token_id": 0} if name == "t5" else {}
    ours, eager = pair(name, device, auto=HEADS.get(name, hf.AutoModelForCausalLM), sizes=sizes)
    settings = {"cache_implementation": cache, "disable_compile": True, "eos_token_id": None}
    assert_same_generation(ours, eager, prompts(ours), **settings)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@torch.no_grad()
def test_a_prompt_in_pieces(request, device, name):
    """The window's cache drops its oldest keys on the way."""
    (ours, eager), inputs, cache = pair(name, device), batch(device), None
    expected, pieces = real_rows(eager, inputs), []
    request.getfixturevalue("no_dense_mask")
    for start, end in [(0, 20), (20, 21), (21, 37)]:
        output = ours(inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end], past_key_values=cache)
        pieces, cache = [*pieces, output[0]], output.past_key_values
    torch.testing.assert_close(torch.cat(pieces, 1)[inputs["attention_mask"].bool()], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", ["positions", "offsets", "compiled offsets"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
@torch.no_grad()
def test_packed_documents(request, device, name, way):
    (ours, eager), lengths = pair(name, device), [5, 1, 31, 17, 20]
    ids, positions = torch.randint(3, 100, (74,), device=device), torch.cat(list(map(torch.arange, lengths))).to(device)
    expected = torch.cat([eager(each[None])[0][0] for each in ids.split(lengths)])
    if way == "compiled offsets":
        ours = torch.compile(ours, backend=Rewritten(), fullgraph=True)
    else:
        request.getfixturevalue("no_dense_mask")
    if way == "positions":
        actual = ours(ids.view(2, 37), position_ids=positions.view(2, 37), use_cache=False)[0]
    else:
        ends = offsets(lengths, device)
        actual = ours(ids[None], position_ids=positions[None], cu_seq_lens_q=ends, cu_seq_lens_k=ends)[0]
    torch.testing.assert_close(actual.flatten(0, 1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["bert", "gemma2", "gpt_oss", "t5"])
def test_training(device, name, autocast):
    (ours, inputs), (eager, _) = (
        labelled(name, device, attn_implementation=each, experts_implementation="eager")
        for each in ("fusedops", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    inputs["attention_mask"][:, 0] = 1  # so that every query sees a key
    assert_trains_like_eager(step(ours, ours, inputs, autocast), eager, inputs, autocast)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_and_checkpointing(device, reentrant):
    model, inputs = labelled("llama", device, attn_implementation="fusedops", sizes={"attention_dropout": 0.3})
    results = [step(model, model, inputs)]
    for _ in range(2):
        torch.manual_seed(1)
        results.append(step(model.train(), model, inputs))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert results[0]["loss"] != results[1]["loss"]
    torch.testing.assert_close(results[1], results[2])


@pytest.mark.slow_unless("llama|gpt_oss-rewritten")
@pytest.mark.parametrize("way", ["inductor", "rewritten", "skip_padding", "by layer", "by layer with inductor"])
@pytest.mark.parametrize("name", ["llama", "mistral", "modernbert", "gpt_oss"])
@torch.no_grad()
def test_the_same_model_compiles(device, name, way):
    need_attention(device, torch.bfloat16)
    (ours, eager), backend = pair(name, device, torch.bfloat16), Rewritten(skip_padding=way == "skip_padding")
    for part in ours.layers if "layer" in way else [ours]:
        part.compile(backend="inductor" if "inductor" in way else backend, fullgraph=True)
    for length in (37, 20, 45)[: 3 if way == "by layer" else 1]:
        assert_like_eager(ours, eager, batch(device, length=length) | {"use_cache": False})
    if way in ("rewritten", "skip_padding"):
        assert backend.report.fused["attention"] == LAYERS and bool(backend.report.packed) == (way == "skip_padding"), (
            str(backend.report)
        )
        assert all(plan.args[0].meta["val"].shape[2] == 1 for plan in backend.calls("_attention_plan"))


RULES = {
    "window": masking_utils.sliding_window_causal_mask_function(5),
    "two-sided window": masking_utils.sliding_window_bidirectional_mask_function(3),
    "chunks": masking_utils.chunked_causal_mask_function(4, torch.tensor([0, 3])),
    "prefix": masking_utils.or_masks(masking_utils.causal_mask_function, lambda b, h, q, k: k < 6),
    "documents": masking_utils.packed_sequence_mask_function(torch.arange(40).view(2, 20) // 7),
    "scattered documents": masking_utils.packed_sequence_mask_function(torch.arange(40).view(2, 20) % 3),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("sizes", [(20, 20, 0, 0), (4, 9, 13, 8), (4, 20, 3, 0)], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_a_model_that_reads_its_mask_sees_transformers_own(rule, sizes, padded):
    arguments = dict(zip(["q_length", "kv_length", "q_offset", "kv_offset"], sizes, strict=True))
    arguments |= {
        "batch_size": 2,
        "mask_function": RULES[rule],
        "attention_mask": torch.rand(2, 20) > 0.3 if padded else None,
    }
    assert torch.equal(make_mask(**arguments) + 0, masking_utils.eager_mask(**arguments))


def test_a_mask_that_the_model_has_written_is_used_as_written(device):
    q, mask = torch.randn(1, 1, 9, 8, device=device), make_mask(1, 9, 9, device=device)
    mask[..., 1:] = -torch.inf
    out, _ = fusedops.hf.attend(None, q, q, q, mask)
    torch.testing.assert_close(out, q[:, :, :1].expand_as(out))


def test_sparse_attention_by_blocks_is_refused(device):
    q = torch.randn(1, 1, 9, 8, device=device)
    with pytest.raises(NotImplementedError, match="block_indices"):
        fusedops.hf.attend(None, q, q, q, None, block_indices=q)


def eager_attention_forward(module, query, key, value, attention_mask, sliding_window=None, temperature=None, **kwargs):
    """Stands beside `OwnAttention`, as a model's does. Only its signature is read."""


class OwnAttention(torch.nn.Module):
    def forward(self, q, **options):
        return fusedops.hf.attend(self, q, q, q, None, **options)[0]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [OwnAttention, type("Derived", (OwnAttention,), {"__module__": "builtins"})])
def test_an_argument_that_only_the_models_own_attention_knows_is_refused(device, kind, compiled):
    q = torch.randn(1, 1, 9, 8, device=device)
    attend = torch.compile(kind(), backend=Rewritten()) if compiled else kind()
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q).transpose(1, 2)
    torch.testing.assert_close(attend(q, temperature=None, sliding_window=4, position_ids=q), expected)
    with pytest.raises(NotImplementedError, match="this model's temperature"):
        attend(q, temperature=2.0)


@pytest.mark.skipif("inkling2_text" not in hf.CONFIG_MAPPING, reason="needs a newer release")
def test_sinks_that_vary_by_query_are_refused():
    assert "this model's sinks" in registered.run("inkling2_text").note


def test_queries_that_every_sample_shares(device):
    def attend(q, k, v):
        return fusedops.hf.attend(None, q, k, v, None)[0].transpose(1, 2)

    inputs = [torch.randn(samples, 2, 9, 16, device=device) for samples in (1, 3, 3)]
    plain = torch.nn.functional.scaled_dot_product_attention
    assert_accurate(gradients(attend, *inputs), gradients(plain, *inputs), gradients(plain, *widen(inputs)))


@pytest.mark.parametrize("architecture", ["deepseek_v32", "deepseek_v4", "bridgetower", "mpnet", "clip"])
def test_models_that_work_on_their_masks(architecture):
    assert registered.run(architecture).status == "right"


def test_inference_keeps_autocast_dropout_and_the_refusal_of_forward_mode():
    q = torch.randn(1, 2, 9, 16)

    def attend(q, **options):
        return fusedops.hf.attention.attend(torch.nn.Module(), q, q, q, None, **options)[0]

    with torch.no_grad():
        assert not torch.equal(attend(q, dropout=0.5), attend(q, dropout=0.5))
        with torch.autocast("cpu"):
            assert attend(q).dtype == torch.bfloat16
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(attend, (q,), (q,))


def test_an_index_of_minus_one_names_no_key():
    q, k, v = torch.randn(3, 1, 2, 4, 16)
    indices = torch.tensor([[[0, -1], [-1, 1], [2, 0], [3, -1]]])
    shown = (indices[..., None] == torch.arange(4)).any(2)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, shown).transpose(1, 2)
    torch.testing.assert_close(fusedops.hf.attend(None, q, k, v, None, indices=indices)[0], expected)


@pytest.mark.skipif(not hasattr(masking_utils, "remap_positions_for_packed_sequence"), reason="needs a newer release")
@pytest.mark.parametrize(
    ("positions", "documents"),
    [([0, 1, 2, 5, 6], [0, 0, 0, 1, 1]), ([0, 1, 2, 0, 1], [0, 0, 0, 0, 0]), ([0, 1, 7, 2, 3], [0, 0, 1, 0, 0])],
    ids=["consecutive", "repeated", "interrupted"],
)
def test_a_window_over_positions(positions, documents):
    window = masking_utils.sliding_window_causal_mask_function(2)
    rule = masking_utils.and_masks(
        masking_utils.remap_positions_for_packed_sequence(window, torch.tensor([positions])),
        masking_utils.packed_sequence_mask_function(torch.tensor([documents])),
    )
    sizes = {"batch_size": 1, "q_length": 5, "kv_length": 5, "mask_function": rule}
    assert torch.equal(make_mask(**sizes).built() == 0, masking_utils.sdpa_mask(**sizes, allow_is_causal_skip=False))
