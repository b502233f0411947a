"""Training through Inductor itself, by each door."""

import copy

import pytest
import torch
import transformers as hf
from torch._dynamo.utils import counters

import fusedops
from tests.rewrite.harness import launches
from tests.rewrite.models import LAYERS
from tests.tensors import need_attention
from tests.training.harness import assert_trains_like_eager, labelled, step


@pytest.fixture(autouse=True)
def runs_every_type(device):
    need_attention(device, torch.bfloat16)


def backwards(function, *args):
    """The result, and how often attention's backward ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(*args)
    return result, sum(event.name == "fusedops::_flash_attention_backward" for event in profile.events())


@pytest.mark.slow_unless("llama")
@pytest.mark.parametrize(
    ("name", "autocast", "options"),
    [("bert", torch.bfloat16, {"skip_padding": True}), ("llama", None, {"mode": "reduce-overhead"})],
    ids=["bert", "llama"],
)
def test_the_one_line(device, name, autocast, options):
    model, inputs = labelled(name, device)
    compiled = torch.compile(lambda **inputs: model(**inputs).loss, backend="fusedops", options=options, fullgraph=True)
    step(compiled, model, inputs, autocast)
    assert backwards(step, compiled, model, inputs, autocast)[1] == LAYERS or device == "cuda"
    for _ in range(2):
        inputs["input_ids"] = inputs["input_ids"].roll(1, 1)
        actual = copy.deepcopy(step(compiled, model, inputs, autocast))
    assert_trains_like_eager(actual, model, inputs, autocast)


def test_a_warm_start_finds_a_training_graph_in_the_cache(device):
    x, gain = torch.randn(9, 32, device=device, requires_grad=True), torch.randn(32, device=device)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda x: torch.rms_norm(x, [32], gain), backend="fusedops")(x).sum().backward()
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


class Block(torch.nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.checkpointed, self.norm = checkpointed, torch.nn.LayerNorm(32)

    def body(self, x):
        attended = torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
        return self.norm(torch.nn.functional.dropout(attended, 0.3) + x).sin()

    def forward(self, x):
        return (
            torch.utils.checkpoint.checkpoint(self.body, x, use_reentrant=False) if self.checkpointed else self.body(x)
        )


@pytest.mark.slow_unless("0.1")
@pytest.mark.parametrize(("checkpointed", "budget"), [(False, 1.0), (True, 1.0), (False, 0.1)])
def test_compiled_dropout_is_fresh_and_its_backward_has_the_forwards_masks(device, checkpointed, budget):
    x = torch.randn(2, 2, 40, 32, device=device, requires_grad=True)
    compiled = torch.compile(Block(checkpointed).to(device), backend="fusedops", fullgraph=True)

    def loss(x, seed=0):
        torch.manual_seed(seed)
        with torch._functorch.config.patch(activation_memory_budget=budget):
            return compiled(x).double().sum()

    [gradient] = torch.autograd.grad(loss(x), x)
    move = gradient / gradient.square().sum()
    assert (
        loss((x + move).detach().requires_grad_()) - loss((x - move).detach().requires_grad_())
    ).item() == pytest.approx(2, rel=0.01)
    assert loss(x) == loss(x) != loss(x, 1)
    assert launches(loss, x)[1]["norm"] == 1


@pytest.mark.slow_unless("0.0-(global|region)$")
@pytest.mark.parametrize("way", ["global", "region", "stock"])
@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_dropouts_seeds_survive_a_memory_budget(device, budget, way):
    if way == "region" and not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this torch has no regional budget")

    def weigh(q, v):
        if way == "region":
            with torch.autograd.graph.region_activation_memory_budget(budget):
                return torch.nn.functional.scaled_dot_product_attention(q, q, v, dropout_p=0.5)
        return torch.nn.functional.scaled_dot_product_attention(q, q, v, dropout_p=0.5)

    q, v = torch.randn(1, 1, 32, 32, device=device), torch.eye(32, device=device)[None, None].requires_grad_()
    options = {"disable": ["attention", "norm", "rotary", "linear"] if way == "stock" else []}
    with torch._functorch.config.patch(activation_memory_budget=1.0 if way == "region" else budget):
        weights = torch.compile(weigh, backend="fusedops", options=options, fullgraph=True)(q, v)
        torch.testing.assert_close(torch.autograd.grad(weights.sum(), v)[0][0, 0, :, 0], weights[0, 0].sum(0))


@torch.library.custom_op("tests::shake", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def shake(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Like PyTorch's attention on a GPU, it has a second result that only the backward reads."""
    noise = torch.rand_like(x)
    return x * noise, noise


shake.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
shake.register_autograd(
    lambda ctx, gradient, _: gradient * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)
DRAWS = {
    "dropout": lambda x: torch.native_dropout(x, 0.5, True)[0] * x,
    "shake": lambda x: shake(x)[0] * x,
    "shake without a gradient": lambda x: shake(x.detach())[0] * x * x,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fusedops fused nothing")
@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize("name", DRAWS)
def test_a_random_op_with_two_results_gives_the_backward_the_same(device, name, budget):
    x = torch.ones(64, 64, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = torch.compile(DRAWS[name], backend="fusedops", options={"fallback_random": True})(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_dropout_is_fresh_at_each_replay(device):
    compiled = torch.compile(Block(False).to(device), backend="fusedops", mode="reduce-overhead")
    x, sums = torch.randn(2, 2, 40, 32, device=device, requires_grad=True), set()
    counters.clear()
    for _ in range(6):
        sums.add(torch.autograd.grad(compiled(x).sum(), x)[0].sum().item())
    assert len(sums) == 6 and not counters["inductor"]["cudagraph_skips"]


def test_a_bias_that_the_caller_overwrites_before_the_backward_is_an_error(device):
    q, bias = torch.randn(2, 2, 40, 16, device=device, requires_grad=True), torch.randn(40, 40, device=device)
    y = torch.compile(lambda q, bias: (q @ q.mT + bias).softmax(-1) @ q, backend="fusedops")(q, bias)
    bias.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.slow
def test_fp16_with_a_gradient_scaler(device):
    model, inputs = labelled("llama", device)
    scaler, optimiser = torch.amp.GradScaler(device, init_scale=2.0**40), torch.optim.SGD(model.parameters(), lr=0)
    compiled = torch.compile(lambda **inputs: model(**inputs).loss, backend="fusedops")
    for scale in (2.0**40, 1024.0):
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = compiled(**inputs)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        found = {name: x.grad.clone() for name, x in model.named_parameters()}
        assert all(x.isfinite().all() for x in found.values()) == (scale == 1024), "an overflow must show"
        scaler.update(1024.0)
    assert_trains_like_eager(found | {"loss": loss.detach()}, model, inputs, torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("door", ["enable", "compile"])
def test_trainer(device, door, tmp_path, reports):
    model, inputs = labelled("llama", device)
    rows = [{name: x[row].cpu() for name, x in inputs.items() if torch.is_tensor(x)} for row in range(4)]
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1, "learning_rate": 1e-3}
    options |= {"use_cpu": device == "cpu", "save_strategy": "no", "report_to": [], "disable_tqdm": True, "tf32": False}

    def losses(model, **more):
        trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, **options, **more), train_dataset=rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    expected = losses(copy.deepcopy(model))
    fusedops.enable() if door == "enable" else model.compile(backend="fusedops")
    try:
        actual = losses(model, torch_compile=door == "enable")
    finally:
        fusedops.disable()
    assert actual == pytest.approx(expected, rel=1e-4) and actual[-1] < actual[0]
    assert sum(report.fused["attention"] for report in reports) == LAYERS
