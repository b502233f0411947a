"""What each of two processes checks against one process. test_distributed.py starts them with torchrun."""

import copy
import sys
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops import patterns
from fusedops.patterns.driver import RewriteFailed
from tests.ops.samples import samples
from tests.rewrite.harness import Rewritten
from tests.rewrite.models import LAYERS, counts
from tests.training.harness import assert_trains_like_eager, labelled, step


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def check_step(run, model, single, inputs, own_inputs):
    """`single` is the same model in one process, which gets the whole batch."""
    step(run, model, own_inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = {name: whole(x) for name, x in step(run, model, own_inputs).items()}
    dist.all_reduce(found["loss"].div_(2))
    assert_trains_like_eager(found, single, inputs)
    ran = [event.name for event in profile.events()]
    assert ran.count("fusedops::_flash_attention_backward") == LAYERS
    assert ran.count("fusedops::_linear_activation_backward") == LAYERS
    assert "fusedops::_norm_backward" in ran


def data_parallel(wrap):
    model, inputs = labelled("llama", "cpu")
    inputs["labels"] = inputs["input_ids"]  # as many on each rank, so that the mean of their means is the batch's
    own = {name: x.chunk(2)[dist.get_rank()] if torch.is_tensor(x) else x for name, x in inputs.items()}
    single = copy.deepcopy(model)
    check_step(wrap(model), model, single, inputs, own)


def ddp(_mesh):
    def wrap(model):  # buckets this small cut the graph into pieces
        return torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.15), backend="fusedops")

    dist._DEFAULT_FIRST_BUCKET_BYTES = 0
    data_parallel(wrap)


def ddp_around_optimize(_mesh):
    """The graph stays whole, and makes no logits."""
    reports, rewrite = [], patterns.rewrite
    patterns.rewrite = lambda *args: reports.append(rewrite(*args)) or reports[-1]
    dist._DEFAULT_FIRST_BUCKET_BYTES = 0
    data_parallel(lambda model: torch.nn.parallel.DistributedDataParallel(fusedops.optimize(model), bucket_cap_mb=0.15))
    assert [len(report.deferrals) for report in reports] == [1]


def fsdp(mesh):
    def wrap(model):
        for layer in model.model.layers:
            layer.compile(backend="fusedops")
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    data_parallel(wrap)


def tensor_parallel(mesh):
    model, inputs = labelled("llama", "cpu")
    single = copy.deepcopy(model)
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    assert fusedops.explain(model, **inputs).fused == counts("llama")
    check_step(torch.compile(model, backend="fusedops", fullgraph=True), model, single, inputs, inputs)


def compare(function, plain, placements, mesh, is_local):
    """Runs the function on plain tensors, and on DTensors of them, and compares results and gradients."""
    floats = [name for name, x in plain.items() if torch.is_tensor(x) and x.is_floating_point()]
    found = []
    for place in (torch.Tensor.clone, None):
        named = {
            name: (
                place(x) if place else distribute_tensor(x, mesh, [placements.get(name, Replicate())])
            ).requires_grad_(name in floats)
            if torch.is_tensor(x)
            else x
            for name, x in plain.items()
        }
        with CommDebugMode() as traffic:
            results = tree_leaves(function(**named))
        assert place or (traffic.get_total_counts() == 0) == is_local
        results = [whole(y) for y in results]
        gradients = torch.autograd.grad(sum(y.square().mean() for y in results), [named[name] for name in floats])
        found.append([*results, *map(whole, gradients)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def explicit_ops(mesh):
    cases = [
        ("attention", dict.fromkeys("qkv", Shard(1)), True),
        ("attention", dict.fromkeys(["q", "k", "v", "mask"], Shard(0)), True),
        ("attention", dict.fromkeys("qkv", Shard(2)), False),
        ("attention_varlen", dict.fromkeys("qkv", Shard(1)), True),
        ("rotary", dict.fromkeys("qk", Shard(1)), True),
        ("linear", {"weight": Shard(0), "bias": Shard(0), "residual": Shard(2)}, True),
        ("linear", {"x": Shard(2), "weight": Shard(1)}, False),
        ("gated_linear", {"gate_weight": Shard(0), "up_weight": Shard(0)}, True),
        ("matmul", {"b": Shard(2)}, True),
        ("add_layer_norm", {"x": Shard(2)}, False),
        ("rms_norm", {"x": Shard(0)}, False),  # three rows do not split evenly
        ("linear_cross_entropy", {"weight": Shard(0)}, False),
    ]
    for name, placements, is_local in cases:
        compare(getattr(fusedops, name), samples("cpu", torch.float32)[name], placements, mesh, is_local)


def whole_dtensors(mesh):
    """Where the activations stay DTensors too."""

    def block(x, gate, up, q, k, v):
        return F.silu(F.linear(x, gate)) * F.linear(x, up), F.scaled_dot_product_attention(q, k, v)

    plain = {"x": torch.randn(6, 16), "gate": torch.randn(8, 16), "up": torch.randn(8, 16)}
    plain |= {name: torch.randn(2, 4, 9, 16) for name in "qkv"}
    backend = Rewritten()
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    placements = dict.fromkeys(["gate", "up"], Shard(0)) | dict.fromkeys("qkv", Shard(1))

    def either(**named):
        with (
            torch.utils._python_dispatch._disable_current_modes(),
            sdpa_kernel(SDPBackend.MATH),
        ):  # DTensor has no rule for the CPU's flash
            return (compiled if isinstance(named["x"], DTensor) else block)(**named)

    compare(either, plain, placements, mesh, True)
    assert backend.report.fused == {"attention": 1, "norm": 0, "rotary": 0, "linear": 1}, str(backend.report)


if __name__ == "__main__":
    warnings.simplefilter("error", RewriteFailed)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    globals()[sys.argv[1]](init_device_mesh("cpu", (2,)))
    dist.destroy_process_group()
