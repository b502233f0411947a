import pytest
import torch
import transformers as hf

from tests.rewrite.harness import Rewritten, assert_all_ran, launches
from tests.rewrite.models import COMMON, assert_matches_eager, batch, build, counts
from tests.tensors import need_attention


@pytest.mark.slow_unless("bert-dtype0|llama-dtype1")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", COMMON)
def test_the_one_line(device, dtype, name):
    need_attention(device, dtype)
    model = build(name, device, dtype)
    compiled = torch.compile(model, backend="fusedops", fullgraph=True)
    compiled(**batch(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in (batch(device, padded=False), batch(device)):
            output, ran = launches(compiled, **inputs)
            assert_all_ran(ran, counts(name))
            assert_matches_eager(output, model, inputs)


@pytest.mark.slow_unless("bert.*sdpa|gpt2-no mask|llama-dynamic")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("setting", ["fp16", "dynamic", "inference_mode", "no mask"])
@pytest.mark.parametrize("name", COMMON)
def test_the_counts_hold(device, name, setting, attention):
    need_attention(device, torch.float32)
    model = build(name, device, torch.float16 if setting == "fp16" else torch.float32, attn_implementation=attention)
    inputs, backend = batch(device), Rewritten()
    if attention == "eager" and setting != "fp16":
        inputs["attention_mask"][:, 0] = 1  # in fp64, transformers itself gives NaN for a row with no key
    if setting == "no mask":
        inputs = {"input_ids": inputs["input_ids"], "use_cache": False}
    mode = torch.inference_mode() if setting == "inference_mode" else torch.no_grad()
    with mode:
        output = torch.compile(model, backend=backend, dynamic=setting == "dynamic")(**inputs)
        assert backend.report.fused == counts(name), str(backend.report)
        assert_matches_eager(output, model, inputs)


@pytest.mark.parametrize("name", COMMON)
def test_the_dense_mask_is_never_made(name):
    backend = Rewritten()
    torch.compile(build(name, "cpu"), backend=backend)(**batch("cpu"))
    [plan] = backend.calls("_attention_plan")
    assert plan.args[0].meta["val"].shape == (4, 1, 1, 37)


@pytest.mark.slow
def test_one_dynamic_compile_serves_every_shape(device):
    need_attention(device, torch.float32)
    model = build("llama", device)
    compiled = torch.compile(model, backend="fusedops", dynamic=True)
    compiled(**batch(device, 3, 37))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, length in [(2, 5), (5, 128), (3, 129), (4, 300)]:
            inputs = batch(device, rows, length)
            assert_matches_eager(compiled(**inputs), model, inputs)


def test_weights_changed_in_place_are_seen(device):
    model, inputs = build("llama", device, torch.float16), batch(device)
    compiled = torch.compile(model, backend="fusedops")
    compiled(**inputs)
    for parameter in model.parameters():
        parameter.mul_(-0.9)
    assert_matches_eager(compiled(**inputs), model, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", COMMON)
def test_cuda_graphs_keep_the_weights_static(name):
    model = build(name, "cuda", torch.float16)
    compiled = torch.compile(model, backend="fusedops", mode="reduce-overhead")
    for _ in range(4):
        inputs = batch("cuda") | {"use_cache": False}
        assert_matches_eager(compiled(**inputs), model, inputs)
    [[recorded]] = torch._inductor.cudagraph_trees.get_manager(0).roots.values()
    assert len(recorded.non_static_input_idx) <= 3


TEXTS = ["Fused kernels read each tensor once.", "A second text is longer, so the first one has to be padded to match."]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("repository", "kind", "layers"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "bert", 6),
        ("openai-community/gpt2", "gpt2", 12),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", 30),
    ],
)
def test_real_weights(device, repository, kind, layers):
    need_attention(device, torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(device))
    model = hf.AutoModel.from_pretrained(repository, dtype=torch.float32).to(device)
    rewritten = Rewritten()
    assert_matches_eager(torch.compile(model, backend=rewritten)(**inputs), model, inputs)
    assert (rewritten.report.fused, rewritten.report.skipped) == (counts(kind, layers), [])
    if kind != "bert":  # test_generate.py takes the others through Inductor
        return
    # Inductor's own code adds rounding of its own, so with it in the path the peer is stock Inductor.
    assert_matches_eager(torch.compile(model, backend="fusedops")(**inputs), model, inputs, torch.compile(model))
