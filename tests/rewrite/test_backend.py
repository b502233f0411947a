import logging
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import lookup_backend
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops import backend, patterns
from fusedops._native import MAX_HEAD_SIZE
from fusedops.internals import weight_guards
from tests.rewrite.harness import check
from tests.rewrite.models import batch, build, counts


def block(x, w):
    return F.layer_norm(F.gelu(F.linear(x, w)) + x, [16], w[0])


@pytest.fixture
def inputs():
    return torch.randn(5, 16), torch.randn(16, 16)


def ops_run(function, inputs, reference=block, **settings):
    """Compiles afresh, checks the result, and names the ops of ours that ran."""
    torch.compiler.reset()
    compiled = torch.compile(function, **{"backend": "fusedops"} | settings)
    compiled(*inputs)
    with torch.profiler.profile() as profile:
        result = compiled(*inputs)
    torch.testing.assert_close(result, reference(*inputs))
    return {event.name.removeprefix("fusedops::") for event in profile.events() if "fusedops::" in event.name}


def test_the_backend_needs_no_import(tmp_path):
    program = """
import sys, torch
norm = torch.compile(torch.nn.LayerNorm(8), backend="fusedops")
with torch.no_grad():
    print(norm(torch.arange(8.0)).shape, "fusedops.patterns" in sys.modules, "transformers" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "torch.Size([8]) True False\n", result.stderr


def test_caches_never_give_another_settings_code(inputs):
    for _ in range(2):
        counters.clear()
        assert ops_run(block, inputs, backend="inductor") == set()
        assert ops_run(block, inputs) == {"_linear", "_norm"}
        assert ops_run(block, inputs, options={"disable": ["norm"]}) == {"_linear"}
        assert ops_run(block, inputs, options={"disable": ["norm", "linear"]}, dynamic=False) == set()
    assert counters["aot_autograd"]["autograd_cache_hit"] == 4


def test_a_change_to_our_source_misses_the_caches(inputs, monkeypatch, tmp_path):
    ops_run(block, inputs)
    monkeypatch.setattr(backend, "source_digest", lambda: f"{tmp_path} {torch.seed()}")
    counters.clear()
    ops_run(block, inputs)
    assert (counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]) == (0, 0)


def test_constants_are_part_of_the_cache_key(inputs):
    for values in ([2.0], [3.0], [2.0] * 16, [3.0] * 16):

        def scaled(x, w, values=tuple(values)):
            return block(x, w) * torch.tensor(values)

        assert ops_run(scaled, inputs, scaled) == {"_linear", "_norm"}


@pytest.mark.parametrize(
    "settings",
    [{"mode": "max-autotune-no-cudagraphs"}, {"options": {"mode": "max-autotune-no-cudagraphs", "cpp.threads": 1}}],
)
def test_modes_and_options_reach_inductor(inputs, monkeypatch, settings):
    seen, compile_fx = {}, backend.compile_fx
    monkeypatch.setattr(backend, "compile_fx", lambda *a, **k: seen.update(k["config_patches"]) or compile_fx(*a, **k))
    assert ops_run(block, inputs, **settings) == {"_linear", "_norm"}
    assert seen["max_autotune"] and seen.get("cpp.threads") == settings.get("options", {}).get("cpp.threads")


def test_the_users_own_pass_still_runs(inputs):
    graphs = []
    with torch._inductor.config.patch(pre_grad_custom_pass=lambda graph: graphs.append(graph)):
        assert ops_run(block, inputs) == {"_linear", "_norm"}
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disable": ["softmax"]}, "must be a list from attention, norm, rotary, linear"),
        ({"disable": "norm"}, "must be a list"),
        ({"disabel": []}, "'disabel' is neither"),
        ({"mode": "fastest"}, "mode=fastest"),
        ({"skip_padding": "no"}, "must be True or False"),
    ],
)
def test_bad_options(inputs, options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(block, backend="fusedops", options=options)(*inputs)


def warnings_of(function, *calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [function(*arguments) for arguments in calls]
    return results, [str(warning.message) for warning in caught if "fusedops" in str(warning.message)]


def test_nothing_to_fuse_warns_once():
    compiled = torch.compile(lambda x: x.sin() + 1, backend="fusedops", dynamic=False)
    _, [message] = warnings_of(compiled, [torch.ones(3)], [torch.ones(4)])
    assert "fused nothing" in message and "holds no attention" in message


def test_a_small_function_beside_a_model_does_not_warn(inputs):
    """Under Trainer, a graph break makes a graph of its own of the loss, and of accelerate's cast."""

    def cast(y):
        return y.double()

    @torch.compiler.disable(recursive=False)
    def wrapper(x, w):
        return cast(block(x, w))

    assert warnings_of(torch.compile(lambda x, w: wrapper(x, w), backend="fusedops"), inputs)[1] == []
    [message] = warnings_of(torch.compile(torch.nn.Conv1d(5, 5, 1), backend="fusedops"), inputs[:1])[1]
    assert "fused nothing" in message


UNEQUAL = {
    "over the heads": lambda q, k, v: (q @ k.mT / 4).softmax(1) @ v,
    "over the queries": lambda q, k, v: (q @ k.mT / 4).softmax(-2) @ v,
    "another transpose": lambda q, k, v: (q @ k.transpose(0, 3) / 4).softmax(0) @ v,
}


@pytest.mark.filterwarnings("ignore:fusedops fused nothing")
@pytest.mark.parametrize("options", [{}, {"disable": ["attention"]}], ids=["declined", "disabled"])
@pytest.mark.parametrize("name", UNEQUAL)
def test_inductors_attention_patterns_take_no_graph_that_is_unequal(name, options):
    assert ops_run(UNEQUAL[name], [torch.randn(4, 4, 4, 4) for _ in range(3)], UNEQUAL[name], options=options) == set()


@pytest.mark.filterwarnings("ignore:fusedops fused nothing")
def test_they_still_take_one_that_lies_beyond_our_kernels():
    def attend(q, k, v):
        return (q @ k.transpose(-2, -1) / 20).softmax(-1) @ v

    counters.clear()
    with torch._inductor.utils.fresh_cache():
        assert ops_run(attend, [torch.randn(2, 2, 6, 2 * MAX_HEAD_SIZE) for _ in range(3)], attend) == set()
    assert counters["inductor"]["fuse_attention"] == 1


def test_graph_breaks_lose_no_fusion_and_do_not_warn(inputs):
    def broken(x, w):
        x = x + 1
        torch._dynamo.graph_break()
        x = block(x, w)
        torch._dynamo.graph_break()
        return x * 2

    assert warnings_of(lambda: ops_run(broken, inputs, broken), []) == ([{"_linear", "_norm"}], [])
    assert fusedops.explain(broken, *inputs).fused == {"attention": 0, "norm": 1, "rotary": 0, "linear": 1}


def test_a_fault_in_the_rewrite_leaves_the_graph_whole(inputs, monkeypatch):
    monkeypatch.setattr("fusedops.patterns.linear.match.activation_of", lambda _: 1 / 0)
    with pytest.warns(patterns.driver.RewriteFailed, match="ZeroDivisionError"):
        assert ops_run(block, inputs) == set()


def with_cond(x, w):
    return block(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), w)


def with_checkpoint(x, w):
    return block(checkpoint(torch.sin, x, use_reentrant=False), w)


def with_modes(x, w):
    with torch.inference_mode(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        x = x.sin()
    with torch.autocast("cpu"):
        x = (x @ w).float()
    return block(x, w)


def with_data_dependent_rows(x, w):
    return block(x[x[:, 0] > 0], w) * (x[0, 0] > 0).sum().item()


@pytest.mark.parametrize("function", [with_cond, with_checkpoint, with_modes, with_data_dependent_rows])
def test_what_surrounds_the_patterns_survives(inputs, function):
    assert ops_run(function, inputs, function, fullgraph=True) == {"_linear", "_norm"}


def test_a_shape_changed_in_place_leaves_the_graph_alone(inputs):
    def transposing(x, w):
        h = x * 2
        return block(h, w), h[:].t_()

    check(transposing, *inputs, skipped="shape or storage in place")


def test_a_view_that_comes_out_of_a_higher_order_op_sees_later_writes(inputs):
    def aliasing(x, w):
        h = x * 2
        row = checkpoint(lambda a: a[0], h, use_reentrant=False)
        h.add_(1)
        return block(h, w), row

    assert ops_run(aliasing, inputs, aliasing) == {"_linear", "_norm"}


def test_a_match_never_carries_a_weight_out_of_no_grad(inputs):
    def leaving(x, w):
        with torch.no_grad():
            h = F.linear(x, w)
        return F.relu(h)

    with torch.enable_grad():
        check(leaving, inputs[0], inputs[1].requires_grad_(), skipped="no_grad block")


@pytest.mark.parametrize("norm", [partial(F.batch_norm, training=True), F.instance_norm])
def test_running_statistics_are_updated_as_often_as_before(norm):
    def updating(x, mean, variance):
        before = mean * 2
        norm(x, mean, variance)
        return F.layer_norm(norm(x, mean, variance) * norm(x, mean, variance), [8]), before - mean * 2

    check(updating, torch.randn(8, 8, 8), torch.randn(8), torch.rand(8), norm=1)


def test_random_numbers_are_drawn_as_before(inputs):
    def noisy(x, w):
        torch.rand(3)
        return block(x, w) * (torch.rand(3).sum() >= 0)

    assert len(check(noisy, *inputs, norm=1, linear=1).calls("rand")) == 2


def test_explain_places_each_near_miss():
    model = build("bert", "cpu", attn_implementation="eager")
    report = fusedops.explain(model, **batch("cpu"), output_attentions=True, options={"disable": ["linear"]})
    assert report.fused == counts("bert") | {"attention": 0, "linear": 0}
    assert [miss.module for miss in report.skipped] == [f"encoder.layer.{i}.attention.self" for i in range(2)]
    assert all("modeling_bert.py:" in miss.source and miss.family == "attention" for miss in report.skipped)
    assert str(report).splitlines()[:6] == [
        "family     fused  skipped",
        "attention      0        2",
        "norm           5        0",
        "rotary         0        0",
        "linear         0        0",
        "skipped 2 attention: the attention weights are returned: drop output_attentions, or pass need_weights=False",
    ]


def test_explain_can_be_called_again_and_again(inputs):
    compiled = torch.compile(torch.nn.LayerNorm(16), backend="fusedops")
    assert [fusedops.explain(compiled, inputs[0]).fused["norm"] for _ in range(12)] == [1] * 12


@torch.library.custom_op("fusedops_tests::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    return -x


negated.register_fake(torch.empty_like)


def test_inductors_text_for_a_chain_of_our_ops_stays_short(inputs, monkeypatch):
    def chain(x, w):
        for _ in range(8):
            x = fusedops.linear(x, w / 4, residual=x)
        return negated(x)

    log, messages = logging.getLogger("torch._inductor.graph"), []
    monkeypatch.setattr(log, "info", lambda text, *args: messages.append(text % args))
    monkeypatch.setattr(log, "isEnabledFor", lambda level: level >= logging.INFO)
    with torch._inductor.utils.fresh_cache():
        torch.testing.assert_close(torch.compile(chain)(*inputs), chain(*inputs))
    assert len(max((text for text in messages if "negated" in text), key=len)) < 2000


def test_a_models_float_is_guarded_without_a_tensor():
    model, x = torch.nn.LayerNorm(8), torch.randn(4, 8)
    compiled = torch.compile(lambda x: model(x), backend="fusedops", dynamic=True)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    assert not any(event.name == "aten::item" for event in profile.events())
    model.eps = 3.0
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("change", [torch.nn.Module.bfloat16, torch.nn.Module.requires_grad_])
@torch.enable_grad()
def test_a_weight_that_changed_in_place_never_meets_the_old_graph(monkeypatch, change, is_older):
    """Only an embedding changes, which one of Inductor's own kernels reads."""
    model = torch.nn.Sequential(torch.nn.Embedding(9, 32), torch.nn.LayerNorm(32, elementwise_affine=False))
    ids, graphs = torch.arange(9), []
    monkeypatch.setattr(weight_guards, "IS_NEEDED", weight_guards.IS_NEEDED or is_older)

    def backend(module, inputs):
        graphs.append((lookup_backend("fusedops")(module, inputs), inputs))
        return graphs[-1][0]

    compiled = torch.compile(model.requires_grad_(False), backend=backend)
    for _ in range(2):
        torch.testing.assert_close(compiled(ids), model(ids))
    change(model)
    if weight_guards.IS_NEEDED:
        [(graph, inputs)] = graphs
        with pytest.raises(RuntimeError, match=r"has changed since this model was compiled.*compiler\.reset"):
            torch.compiler.disable(graph)(*inputs)  # as Dynamo calls it
        torch.compiler.reset()
    torch.testing.assert_close(compiled(ids), model(ids))
    assert compiled(ids).requires_grad == model(ids).requires_grad
