"""Every listed family fuses in every layer, and gives eager's numbers."""

import itertools

import peft
import pytest
import torch
import transformers as hf

from tests.rewrite.harness import Rewritten
from tests.rewrite.models import (
    CACHING,
    EAGER_ONLY,
    FAMILIES,
    assert_matches_eager,
    batch,
    build,
    counts,
    inputs_for,
)
from tests.tensors import need_attention

CASES = [
    (name, attention, precision, cache)
    for name, attention, precision, cache in itertools.product(
        FAMILIES, ["sdpa", "eager"], ["fp32", "bf16", "autocast"], [False, True]
    )
    if (attention == "eager" or name not in EAGER_ONLY) and (name in CACHING or not cache)
]


def check_model(model, inputs, wanted):
    backend = Rewritten()
    output = torch.compile(model, backend=backend, fullgraph=True)(**inputs)
    assert (backend.report.fused, backend.report.skipped) == (wanted, []), str(backend.report)
    assert_matches_eager(output, model, inputs)
    return backend


@pytest.mark.slow_unless("sdpa-bf16-False|(gpt2|llama|t5|mpnet|gptj)-eager-bf16-False")
@pytest.mark.parametrize(("name", "attention", "precision", "cache"), CASES)
def test_family(device, name, attention, precision, cache):
    need_attention(device, torch.bfloat16)
    if cache and name in ("t5", "whisper") and torch.__version__ < "2.13":
        pytest.skip("this torch cannot trace the making of an encoder-decoder cache, with any backend")
    model = build(name, device, torch.bfloat16 if precision == "bf16" else torch.float32, attn_implementation=attention)
    inputs = inputs_for(model) | ({"use_cache": cache} if name in CACHING else {})
    if attention == "eager" and precision != "bf16" and "attention_mask" in inputs:
        inputs["attention_mask"].fill_(1)[0, -3:] = 0  # in fp64, transformers gives NaN for a row with no key
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        backend = check_model(model, inputs, counts(name))
    assert not any(backend.calls(op) for op in ("softmax", "scaled_dot_product_attention", "layer_norm", "rsqrt"))


@pytest.mark.parametrize("name", ["t5", "mpnet"])
def test_a_position_bias_leaves_the_mask_to_the_plan(name):
    model = build(name, "cpu")
    backend = check_model(model, inputs_for(model) | ({"use_cache": False} if name in CACHING else {}), counts(name))
    assert all(
        call.args[9] is None or call.args[9].meta["val"].shape[0] == 1 for call in backend.calls("_flash_attention")
    )
    assert backend.calls("_attention_plan")


def test_the_norm_of_each_head_joins_rotary(device):
    need_attention(device, torch.float32)
    backend = check_model(build("qwen3", device), batch(device), counts("qwen3"))
    assert len(backend.norms()) == counts("llama")["norm"]


def test_q_k_and_v_share_a_launch(device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    backend = check_model(build("llama", device, dtype), batch(device, 1, 16), counts("llama"))
    assert [call.args[5] is not None for call in backend.calls("_sibling_linear")] == [True, True]


@pytest.mark.slow_unless("sdpa")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_documents_packed_by_position_never_see_each_other(device, attention):
    need_attention(device, torch.float32)
    model, lengths = build("llama", device, attn_implementation=attention), [150, 1, 40, 130]
    ids = torch.randint(100, (1, sum(lengths)), device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    check_model(model, inputs, counts("llama"))
    together = torch.compile(model, backend=Rewritten())(**inputs)[0]
    torch.testing.assert_close(together, torch.cat([model(part)[0] for part in ids.split(lengths, 1)], 1))


@pytest.mark.slow_unless("all-linear")
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"])
def test_lora(device, targets):
    need_attention(device, torch.float32)
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(build("llama", device, auto=hf.AutoModelForCausalLM), config).eval()
    check_model(model, batch(device), counts("llama"))


@torch.library.custom_op("tests::int8_linear", mutates_args=())
def int8_linear(x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
    return x @ (weight.to(x.dtype) * scale).T


int8_linear.register_fake(lambda x, weight, scale: x.new_empty(*x.shape[:-1], len(weight)))
unseen_linear = torch.compiler.disable(lambda *arguments: int8_linear(*arguments))


class Quantised(torch.nn.Module):
    def __init__(self, linear, opaque):
        super().__init__()
        self.register_buffer("levels", (linear.weight * 128).round().to(torch.int8))
        self.opaque = opaque

    def forward(self, x):
        return (unseen_linear if self.opaque else int8_linear)(x, self.levels, 1 / 128)


@pytest.mark.slow_unless("False")
@pytest.mark.parametrize("breaks_the_graph", [False, True])
def test_the_rest_fuses_around_a_layer_that_we_cannot_see_into(breaks_the_graph):
    model, inputs, backend = build("llama", "cpu"), batch("cpu"), Rewritten()
    for layer in model.layers:
        layer.mlp.down_proj = Quantised(layer.mlp.down_proj, breaks_the_graph)
    assert_matches_eager(torch.compile(model, backend=backend)(**inputs), model, inputs)
    assert all(backend.report.fused.values()) if breaks_the_graph else backend.report.fused == counts("llama")
