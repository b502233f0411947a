import pytest
import torch
import transformers as hf
from torch._inductor.utils import run_and_get_code

from fusedops.patterns.linear import plain
from tests.accuracy import assert_accurate, widen
from tests.rewrite.harness import Rewritten
from tests.rewrite.models import LAYERS, build, counts, exact_twin
from tests.tensors import need_attention

NAMES = ["llama", "qwen3", "mistral", "gemma2", "gpt2"]
SEARCHES = {"greedy": {}, "sampling": {"do_sample": True, "top_k": 5}, "beams": {"num_beams": 3}}


def generator(name, device, dtype=torch.float32):
    need_attention(device, dtype)
    return build(name, device, dtype, auto=hf.AutoModelForCausalLM)


def prompts(device, length=7):
    """Padded on the left."""
    mask = torch.arange(length) >= torch.tensor([0, 3, 5])[:, None]
    return {"input_ids": torch.randint(3, 100, mask.shape, device=device), "attention_mask": mask.long().to(device)}


def compiled_by(backend, **options):
    config = hf.CompileConfig(backend=backend, **options)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def generate(model, inputs, tokens=10, **options):
    """Ten tokens take the sliding windows past full."""
    torch.manual_seed(1)
    return model.generate(**inputs, max_new_tokens=tokens, eos_token_id=None, **options)


def assert_each_graph_fused(backend, name):
    wanted = {family: count * len(backend.graphs) for family, count in counts(name).items()}
    assert backend.graphs and backend.report.fused == wanted, str(backend.report)


@pytest.mark.slow_unless("llama-greedy|mistral-greedy")
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", NAMES)
def test_a_static_cache_gives_eagers_tokens(device, name, search):
    model, inputs, backend = generator(name, device), prompts(device), Rewritten()
    expected, how = generate(model, inputs, **SEARCHES[search]), compiled_by(backend, mode="default")
    if search == "beams":  # transformers compiles no step of a beam search by itself
        model.compile(backend=backend)
        how = {"cache_implementation": "static"}
    assert torch.equal(generate(model, inputs, **SEARCHES[search], **how), expected)
    assert_each_graph_fused(backend, name)
    assert name == "gpt2" or len(backend.calls("_cache_rotary")) >= LAYERS
    assert name != "llama" or [len(node.args[0]) for node in backend.calls("_foreach_add_")] == [LAYERS]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("fill", ["lowest", -torch.inf, -30.0])
def test_a_step_skips_the_keys_that_an_additive_mask_hides(device, dtype, fill):
    """Slots that hold NaN show whether they are read. The last sample has no key, and so takes them all."""
    need_attention(device, dtype)
    (q, k, v), places = (torch.randn(3, 2, n, 16, device=device, dtype=dtype) for n in (1, 600, 600)), torch.arange(600)
    hidden = (places >= torch.tensor([5, 130, 0])[:, None])[:, None, None].to(device)
    mask = hidden.to(dtype).masked_fill(hidden, torch.finfo(dtype).min if fill == "lowest" else fill)
    q[2] *= dtype == torch.float32  # in fp16 eager's fill rounds the scores to steps of 32

    def attend(q, k, v, mask):
        return (q @ k.mT / 4 + mask).softmax(-1) @ v

    expected, exact = attend(q, k, v, mask), attend(q.double() * ~hidden[..., :1], *widen((k, v, mask)))
    if fill != -30.0:
        k[:2, :, 256:] = v[:2, :, 256:] = torch.nan
    else:
        exact = attend(*widen((q, k, v, mask)))
    assert_accurate(torch.compile(attend, backend=Rewritten(), fullgraph=True)(q, k, v, mask), expected, exact)


def step(q, k, keys, values, cos, count, after=lambda count: None):
    """One layer's update of a static cache, as transformers writes it."""
    q, k = (x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * cos.flip(-1) for x in (q, k))
    slots = torch.arange(k.shape[2], device=k.device) + count
    count.add_(k.shape[2])
    keys.index_copy_(2, slots, k)
    values.index_copy_(2, slots, cos)
    return q * 2, after(count)


@pytest.mark.parametrize(
    ("tokens", "after", "counted_last"),
    [(1, lambda count: None, True), (2, lambda count: None, False), (1, lambda count: count * 2, False)],
)
@pytest.mark.parametrize("backend", [Rewritten, lambda: "fusedops"], ids=["rewritten", "inductor"])
def test_the_caches_counter_moves_last_unless_it_is_read(device, tokens, after, counted_last, backend):
    shapes = [(2, 4, tokens, 16), (2, 1, tokens, 16), (2, 1, 9, 16), (2, 1, 9, 16), (2, 1, tokens, 16)]
    ours = [*(torch.randn(shape, device=device) for shape in shapes), torch.tensor(3, device=device)]
    eager, backend = [x.clone() for x in ours], backend()
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close((compiled(*ours, after), ours), (step(*eager, after), eager))
    if backend != "fusedops":
        assert backend.calls("_cache_rotary") and bool(backend.calls("_foreach_add_")) == counted_last


def test_a_counter_stays_inside_inference_mode(device):
    shapes = [(2, 4, 1, 16), (2, 1, 1, 16), (2, 1, 9, 16), (2, 1, 9, 16), (2, 1, 1, 16)]
    with torch.inference_mode():
        given = [*(torch.randn(shape, device=device) for shape in shapes), torch.tensor(3, device=device)]
    torch.compile(torch.inference_mode()(step), backend=Rewritten(), fullgraph=True)(*given)
    assert given[-1] == 4


@pytest.mark.slow_unless("llama-dynamic")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_a_model_compiled_in_place_fuses_its_prefill_and_its_steps(device, name, cache):
    model, inputs, backend = generator(name, device), prompts(device), Rewritten()
    expected = generate(model, inputs)
    model.compile(backend=backend)
    assert torch.equal(generate(model, inputs, cache_implementation=cache, disable_compile=True), expected)
    assert_each_graph_fused(backend, name)


def step_logits(model, tokens, mask, **options):
    """The logits of each step, with generation held to these tokens."""
    length = mask.shape[1]
    inputs = {"input_ids": tokens[:, :length], "attention_mask": mask}
    held = {"prefix_allowed_tokens_fn": lambda row, so_far: [tokens[row, len(so_far)].item()]}
    output = generate(
        model, inputs, tokens.shape[1] - length, **held, **options, return_dict_in_generate=True, output_logits=True
    )
    return torch.stack(output.logits[1:]).to(torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_bf16_logits_for_the_same_prefix(device, name):
    model, inputs = generator(name, device, torch.bfloat16), prompts(device)
    given = generate(model, inputs, 5), inputs["attention_mask"]
    actual = step_logits(model, *given, **compiled_by("fusedops"))
    assert_accurate(actual, step_logits(model, *given), step_logits(exact_twin(model), *given).float())


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_norms_and_residuals_fold_into_the_linears(device, name, monkeypatch):
    if device == "cpu":  # which gains nothing by it, but can show that the result is right
        monkeypatch.setitem(plain.FEW_ROWS, "cpu", range(1, 17))
        monkeypatch.setattr(plain, "folds_norms", lambda _: True)
    model, inputs, backend = (
        generator(name, device, torch.float32 if device == "cpu" else torch.float16),
        prompts(device),
        Rewritten(),
    )
    given = generate(model, inputs, 3), inputs["attention_mask"]
    actual = step_logits(model, *given, **compiled_by(backend, mode="default"))
    assert_accurate(actual, step_logits(model, *given), step_logits(exact_twin(model), *given).float())
    assert backend.calls("_linear") and not backend.calls("linear")
    assert name != "llama" or len(backend.norms()) == 1


@pytest.mark.slow_unless("llama")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_compiled_step_never_copies_the_cache(device, name):
    """The cache's length appears in no other size, so any buffer that holds a copy would show it."""
    model, inputs, length = generator(name, device), prompts(device), 997
    options = compiled_by("fusedops", mode="default") | {"max_cache_len": length}
    actual, [code] = run_and_get_code(generate, model, inputs, **options)
    assert torch.equal(actual, generate(model, inputs))
    allocations = [line for line in code.splitlines() if "empty_strided" in line and " = " in line]
    assert "fusedops._flash_attention." in code and not [line for line in allocations if f"{length}, 16" in line]


@pytest.mark.slow
@pytest.mark.hub
def test_real_weights_give_eagers_greedy_tokens(device, reports):
    repository = "openai-community/gpt2"
    need_attention(device, torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(repository, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(["The quickest way to", "Paris is"], padding=True, return_tensors="pt").to(device)
    model = hf.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).to(device)
    assert torch.equal(generate(model, inputs, 24, **compiled_by("fusedops")), generate(model, inputs, 24))
    assert [report.fused["attention"] for report in reports] == [model.config.num_hidden_layers]
