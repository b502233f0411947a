"""`skip_padding` through gradient checkpointing, and under DDP."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedops
from fusedops.deferred import DeferredLogits
from sweep.decoding import without_inductor
from tests.rewrite.harness import Rewritten
from tests.rewrite.models import LAYERS, batch
from tests.tensors import need_attention
from tests.training.harness import assert_trains_like_eager, labelled, step


def checkpointed(name, device, dropout=0.0, reentrant=False, **options):
    need_attention(device, torch.float32)
    model, inputs = labelled(name, device, **options)
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = dropout
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, inputs


@pytest.mark.slow_unless("bert-sdpa-False|llama-eager-True")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "gemma2", "qwen3"])
def test_models(device, name, attention, reentrant):
    model, inputs = checkpointed(name, device, reentrant=reentrant, attn_implementation=attention)
    autocast, backend = torch.bfloat16 if name == "bert" else None, Rewritten(skip_padding=True)
    actual = step(torch.compile(model, backend=backend, fullgraph=True), model, inputs, autocast)
    assert backend.report.packed == LAYERS, str(backend.report)
    assert sum("checkpoint" in str(node.target) for node in backend.graphs[0].nodes) == LAYERS
    assert_trains_like_eager(actual, model, inputs, autocast)


def test_only_packed_rows_between_the_blocks_are_saved_at_any_length(device, reports):
    model, inputs = checkpointed("llama", device, sizes={"num_hidden_layers": 3})
    eager, saved = copy.deepcopy(model), []
    fusedops.optimize(model, skip_padding=True)
    for length in (37, 50):
        inputs |= batch(device, length=length)
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        assert_trains_like_eager(step(model, model, inputs), eager, inputs)
    assert [report.packed for report in reports] == [3]

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(**inputs)
    weights = {x.data_ptr() for x in model.parameters()}
    states = [x.numel() // 64 for x in saved if x.is_floating_point() and x.data_ptr() not in weights]
    real, whole = inputs["attention_mask"].sum().item(), inputs["attention_mask"].numel()
    packed = [rows for rows in states if real <= rows < whole]
    assert 2 <= len(packed) <= 4 and sum(rows >= whole for rows in states) <= 2, states  # those two are the head's


@pytest.mark.slow
def test_the_backward_has_the_forwards_dropout(device):
    model, inputs = checkpointed("bert", device, dropout=0.2)
    compiled = torch.compile(model, backend="fusedops", options={"skip_padding": True}, fullgraph=True)

    def seeded_step():
        torch.manual_seed(3)
        return step(compiled, model, inputs)

    found, losses = seeded_step(), []
    squares = sum(x.square().sum() for key, x in found.items() if key != "loss")
    for distance in (1e-3, -2e-3):  # along the gradient, the loss must change by its squared length
        for key, parameter in model.named_parameters():
            parameter.data += distance / squares * found.get(key, 0)
        losses.append(seeded_step()["loss"].item())
    assert losses[0] - losses[1] == pytest.approx(2e-3, rel=0.01)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_whose_frozen_embedding_gets_a_hook(device, reports, reentrant):
    need_attention(device, torch.float32)
    eager, inputs = labelled("llama", device)
    eager = peft.get_peft_model(eager, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()
    model = fusedops.optimize(copy.deepcopy(eager), skip_padding=True)
    for each in (model, eager):  # as Trainer does, after `optimize`
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with without_inductor():
        assert_trains_like_eager(step(model, model, inputs), eager, inputs)
    assert [(report.packed, len(report.deferrals), report.skipped) for report in reports] == [(LAYERS, 1, [])]

    embed = fusedops.restore(model).get_input_embeddings()
    assert_trains_like_eager(step(model, model, inputs), eager, inputs)
    assert embed(inputs["input_ids"]).is_leaf and embed(inputs["input_ids"]).requires_grad
    model.disable_input_require_grads()
    assert not embed(inputs["input_ids"]).requires_grad


def layer(x, weight, real, finish=lambda y: y):
    q = F.linear(x, weight).unflatten(-1, (2, 16)).transpose(1, 2)
    return finish(x + F.scaled_dot_product_attention(q, q, q, real[:, None, None]).transpose(1, 2).flatten(2))


def keep_products(_context, op, *_args, **_kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


BLOCKS = {
    "plain": (layer, {}, ""),
    "a policy": (layer, {"context_fn": partial(create_selective_checkpoint_contexts, keep_products)}, ""),
    "it mixes tokens": (partial(layer, finish=lambda y: y.cumsum(1)), {}, "may read padded rows"),
    "a graph of its own": (
        partial(layer, finish=partial(checkpoint, torch.sin, use_reentrant=False)),
        {},
        "holds a graph of its own",
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name):
    block, options, reason = BLOCKS[name]

    def program(x, weight, real):
        for _ in range(2):
            x = checkpoint(block, x, weight, real, use_reentrant=False, **options)
        return (x * real[..., None]).sum(1)

    x, weight = torch.randn(4, 37, 32, requires_grad=True), (torch.randn(32, 32) / 8).requires_grad_()
    real, backend, found = batch("cpu")["attention_mask"].bool(), Rewritten(skip_padding=True), []
    for run in (torch.compile(program, backend=backend, fullgraph=True), program):
        y = run(x, weight, real)
        found.append([y, *torch.autograd.grad(y.square().mean(), [x, weight])])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4 * found[1][2].abs().mean().item())
    assert backend.report.packed == (0 if reason else 2) and reason in backend.report.why_padding_stays()


@pytest.mark.parametrize("finds_unused", [False, True])
def test_under_ddp_the_graph_stays_whole(reports, finds_unused):
    eager, inputs = checkpointed("llama", "cpu", sizes={"intermediate_size": 4096})
    model = fusedops.optimize(copy.deepcopy(eager), skip_padding=True)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        ddp = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2, find_unused_parameters=finds_unused)
        with without_inductor():
            assert_trains_like_eager(step(ddp, model, inputs), eager, inputs)
            logits = ddp(**inputs).logits
    finally:
        torch.distributed.destroy_process_group()
    assert [report.packed for report in reports] == [LAYERS]
    assert isinstance(logits, DeferredLogits) and not logits.source.is_computed()
