from functools import partial

import pytest
import torch

import fusedops
from fusedops.ops.experts.calls import ChooseCall, ExpertSumCall, GroupedLinearCall
from tests import reference
from tests.accuracy import assert_accurate, check_gradients, check_op, gradients, widen
from tests.tensors import LAYOUTS, need_experts, random

CLAMPED = {"activation": "gelu_sigmoid", "interleaved": True, "limit": 1.5, "up_offset": 1.0}
tokens = pytest.mark.parametrize("tokens", [3, 300])


@pytest.fixture
def layer(device, dtype):
    """Gives the arguments by name."""
    need_experts(device, dtype)
    make = partial(random, device=device, dtype=dtype)

    def build(tokens=300, chosen=2, experts=6, width=136, inner=200, parts=2, biased=False, transposed=False):
        def weight(outputs, inputs):
            matrices = make(experts, outputs, inputs, scale=inputs**-0.5)
            return LAYOUTS["last axes swapped" if transposed else "dense"](matrices)

        indices = torch.rand(tokens, experts, device=device).topk(chosen)[1]
        routed = {"x": make(tokens, width), "indices": indices, "weights": make(tokens, chosen)}
        biases = {"gate_up_bias": make(experts, parts * inner), "down_bias": make(experts, width)} if biased else {}
        return routed | {"gate_up_weight": weight(parts * inner, width), "down_weight": weight(width, inner)} | biases

    return build


@tokens
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("parts", "biased", "gate"),
    [(2, False, {}), (2, True, CLAMPED), (2, True, {"limit": 1.0}), (1, True, {"activation": "gelu"})],
    ids=["plain", "clamped", "limited", "no gate"],
)
def test_gates_and_layouts(layer, tokens, transposed, parts, biased, gate):
    arguments = layer(tokens, parts=parts, biased=biased, transposed=transposed)
    check_op("experts", **arguments, **gate)
    # A product that rounds to the other side of a limit changes its gradient by a step, in PyTorch as well.
    check_gradients("experts", **arguments, **gate | ({"limit": 50.0} if "limit" in gate else {}))


def test_a_clamp_passes_no_gradient_beyond_its_limit(layer):
    """Each product is its bias, and so the same in every type. None is the limit, where torch's releases differ."""
    arguments = layer(biased=True)
    bias = arguments["gate_up_bias"]
    bias[bias.abs() == CLAMPED["limit"]] = 0
    check_gradients("experts", **arguments | {"x": 0 * arguments["x"]}, **CLAMPED)


@pytest.mark.parametrize("rows", [9, 15, 16, 17, 63, 64, 65, 127, 128, 129, 2049 + 128])
def test_one_expert_with_every_token(layer, rows):
    arguments = layer(rows, chosen=1, width=64, inner=64)
    _, _, d_up, d_down = check_gradients("experts", **arguments | {"indices": torch.full_like(arguments["indices"], 4)})
    assert not d_up[:4].any() and not d_down[5].any()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    ("tokens", "experts", "width", "inner"), [(3000, 40, 520, 392), (9000, 1024, 32, 16), (16, 64, 1032, 776)]
)
def test_more_work_than_sms(layer, tokens, experts, width, inner):
    check_gradients("experts", **layer(tokens, 8, experts, width, inner))


@pytest.mark.slow_unless("fp32")
@pytest.mark.parametrize(("tokens", "experts", "width", "inner"), [(700, 12, 136, 72), (2000, 256, 32, 16)])
def test_many_tokens_and_many_experts(layer, tokens, experts, width, inner):
    check_gradients("experts", **layer(tokens, 8, experts, width, inner))


@tokens
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_an_expert_chosen_twice_and_indices_that_name_none(layer, device, tokens, index_type):
    arguments = layer(tokens, chosen=4, biased=True)
    indices = arguments["indices"]
    indices[:, 1], indices[::2, 2], indices[1, :] = indices[:, 0], 6, torch.tensor([-1, 7, 2**31 - 1, -(2**31)])
    if index_type == torch.int64:
        indices[0, 3] = 2**32
    dx, d_weights, *_ = check_gradients("experts", **arguments | {"indices": indices.to(index_type)})
    assert not dx[1].any() and not d_weights[::2, 2].any()


@pytest.mark.parametrize(("tokens", "chosen"), [(0, 2), (5, 0)])
def test_no_pairs_at_all(layer, tokens, chosen):
    assert not any(each.any() for each in check_gradients("experts", **layer(tokens, chosen, biased=True)))


@tokens
@pytest.mark.parametrize(("width", "inner"), [(21, 13), (64, 12), (1, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_odd_sizes(layer, tokens, width, inner, transposed):
    arguments = layer(tokens + 13, width=width, inner=inner, biased=True, transposed=transposed)
    (check_gradients if width > 1 else check_op)("experts", **arguments, interleaved=transposed)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layer, layout):
    arguments = {name: LAYOUTS[layout](x) for name, x in layer(70, width=64, inner=72, biased=True).items()}
    check_op("experts", **arguments)


@tokens
def test_a_nan_stays_with_its_token_and_an_unchosen_expert_is_not_read(layer, tokens):
    arguments = layer(tokens, biased=True)
    arguments["indices"].clamp_(max=4)
    arguments["x"][1, 3] = torch.nan
    for name in ("gate_up_weight", "down_weight", "gate_up_bias", "down_bias"):
        arguments[name][5] = torch.nan
    assert check_op("experts", **arguments, **CLAMPED).isnan().any(1).sum() == 1


def test_weights_of_another_type_and_the_same_bits_every_time(layer):
    arguments = layer(1100, chosen=4)
    arguments["weights"] = arguments["weights"].float()
    check_op("experts", **arguments)
    first, second = (gradients(fusedops.experts, **arguments) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_frozen_experts_cost_no_weight_gradient(layer):
    arguments = layer(biased=True)
    y = fusedops.experts(**arguments | {"x": arguments["x"].requires_grad_()})
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y.sum().backward()
    names = {event.name for event in profile.events()}
    assert "fusedops::_experts_gate_backward" in names and "fusedops::_experts_weight_gradient" not in names


@tokens
def test_the_steps_give_what_the_whole_does(layer, tokens):
    def in_steps(x, indices, weights, gate_up_weight, down_weight, gate_up_bias, down_bias):
        before = GroupedLinearCall(x=x, indices=indices, weight=gate_up_weight, bias=gate_up_bias, by_token=True).run()
        inner = reference.gate(before, down_weight.shape[2])
        rows = GroupedLinearCall(x=inner, indices=indices, weight=down_weight, bias=down_bias, by_token=False).run()
        return ExpertSumCall(rows=rows, indices=indices, weights=weights, experts=len(down_weight)).run()

    arguments = layer(tokens + 13, biased=True)
    arguments["indices"][::3, 0] = 6
    plain = (gradients(reference.experts, **each) for each in (arguments, widen(arguments)))
    assert_accurate(gradients(in_steps, **arguments), *plain)


def test_bad_arguments(layer):
    good = layer(5, biased=True)
    for complaint, change in {
        r"x has shape \[4, 136\], but must be \[5, width\]": {"x": good["x"][:4]},
        "indices is float32": {"indices": good["indices"].float()},
        r"indices has shape \[10\]": {"indices": good["indices"].flatten()},
        r"weights has shape \[5, 1\]": {"weights": good["weights"][:, :1]},
        "gate_up_weight has 399 outputs": {"gate_up_weight": good["gate_up_weight"][:, 1:]},
        r"gate_up_weight has shape \[6, 400, 135\]": {"gate_up_weight": good["gate_up_weight"][..., 1:]},
        r"down_weight has shape \[5, 136, 200\]": {"down_weight": good["down_weight"][1:]},
        r"down_weight has shape \[136, 200\]": {"down_weight": good["down_weight"][0]},
        r"down_bias has shape \[136\]": {"down_bias": good["down_bias"][0]},
        "there are 1025 experts": {"gate_up_weight": good["gate_up_weight"][:1].expand(1025, -1, -1)},
        "activation is 'swish'": {"activation": "swish"},
        "limit is -1": {"limit": -1.0},
        "interleaved and up_offset need a gate": {
            "gate_up_weight": good["gate_up_weight"][:, :200],
            "interleaved": True,
        },
    }.items():
        with pytest.raises(ValueError, match=f"^experts: {complaint}"):
            fusedops.experts(**good | change)


@pytest.mark.gpu
@tokens
def test_it_replays_in_a_cuda_graph_with_other_routing(layer, device, tokens):
    if device == "cpu":
        pytest.skip("needs a GPU's tensors")
    arguments = layer(tokens)
    fusedops.experts(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fusedops.experts(**arguments)
    arguments["indices"].random_(3)
    graph.replay()
    assert torch.equal(y, check_op("experts", **arguments))


@pytest.mark.parametrize(("width", "chosen"), [(1, 1), (40, 4), (128, 8), (1024, 32)])
@pytest.mark.parametrize(("softmax", "normalise"), [(False, False), (True, False), (True, True)])
def test_a_routers_choice(device, dtype, width, chosen, softmax, normalise):
    """The scores have many ties, and one row infinities and another a NaN."""
    scores = (random(3, 50, width, device=device, dtype=dtype) * 8).round() / 8 + 0.0625
    scores[0, 0, width // 2 :], scores[0, 1, width // 3] = -torch.inf, torch.nan
    weights, indices = ChooseCall(scores=scores, chosen=chosen, softmax=softmax, normalise=normalise, dtype=0).run()
    assert torch.equal(indices, scores.argsort(stable=True, descending=True)[..., :chosen])

    def plain(scores):
        picked = (scores.softmax(-1) if softmax else scores).gather(-1, indices)
        return picked / picked.sum(-1, keepdim=True) if normalise else picked

    assert_accurate(weights, plain(scores.float()), plain(scores.double()))
    if device == "cuda":
        assert torch.equal(indices.sort()[0], scores.topk(chosen)[1].sort()[0])
