import math

import pytest
import torch

import fusedops
from tests.ops.samples import NAMES, PUBLIC, op, sample_of, samples
from tests.tensors import runs_attention


def cut(axis, size):
    return lambda x: x.narrow(axis, 0, size)


def first(x):
    return x[0]


CASES = [
    ("attention", {"q": first}, r"q has shape \[4, 70, 32\], but must be \[batch, heads, tokens, dim\]"),
    ("attention", {"q": cut(1, 3)}, "k has 2 heads, which does not divide q's 3 heads"),
    ("attention", {"k": cut(3, 16)}, "head size must match"),
    ("attention", {"k": cut(0, 1)}, "batch and head size must match"),
    ("attention", {"v": cut(2, 69)}, "v has shape"),
    ("attention", {"v": torch.Tensor.float}, "v is float32, but must be float16 like q"),
    ("attention", dict.fromkeys("qkv", lambda x: x.repeat(1, 1, 1, 17)), "head size is 544"),
    ("attention", {"mask": cut(3, 69)}, "mask has shape .* does not broadcast"),
    ("attention", {"mask": torch.Tensor.long}, "mask is int64, but must be bool"),
    ("attention", {"window_left": -2}, "window_left is -2"),
    ("attention", {"softcap": -1.0}, "softcap is -1"),
    ("attention", {"softcap": 1e-50}, "softcap is 1e-50"),
    ("attention", {"scale": math.nan}, "scale is nan"),
    ("attention", {"dropout_p": -0.1}, "dropout_p is -0.1"),
    ("attention", {"q": lambda x: x[:, :, :1].expand(2, 4, 2**29 + 1, 32)}, "number of queries .* past the limit"),
    ("attention_varlen", {"cu_seqlens_q": torch.Tensor.long}, "cu_seqlens_q is int64, but must be int32"),
    ("attention_varlen", {"cu_seqlens_k": cut(0, 2)}, "cu_seqlens_k has shape"),
    ("attention_varlen", {"cu_seqlens_q": cut(0, 0)}, "cu_seqlens_q has shape"),
    ("attention_varlen", {"max_seqlen_k": -1}, "max_seqlen_k is -1"),
    ("_attention", {"plan_bits": cut(2, 5)}, "plan was not made for"),
    ("_attention", {"plan_blocks": None}, "plan was not made for"),
    ("layer_norm", {"x": torch.Tensor.double}, "x is float64, but must be float32, float16 or bfloat16"),
    ("layer_norm", {"x": torch.sum}, "x is a scalar"),
    ("layer_norm", {"weight": cut(0, 1)}, r"weight has shape \[1\], but must have \[64\]"),
    ("rms_norm", {"eps": -1.0}, "eps is -1"),
    ("add_rms_norm", {"residual": first}, "residual has shape"),
    ("add_layer_norm", {"dropout_p": 1.5}, "dropout_p is 1.5"),
    ("rotary", dict.fromkeys(["cos", "sin"], first), "must have as many axes as q"),
    ("rotary", dict.fromkeys(["cos", "sin"], lambda x: x.repeat(1, 1, 1, 2)), "one entry for each pair"),
    ("rotary", dict.fromkeys(["cos", "sin"], cut(2, 69)), "does not broadcast against q"),
    ("rotary_", {"sin": cut(3, 8)}, "sin has shape"),
    ("rotary_", {"k": cut(3, 16)}, "k has shape"),
    (
        "linear",
        {"activation": "swish"},
        "activation is 'swish', but must be none, relu, relu2, gelu, gelu_tanh, gelu_sigmoid or silu",
    ),
    ("linear", {"weight": torch.t}, r"weight has shape \[64, 32\], but must be \[outputs, 64\]"),
    ("linear", {"bias": torch.Tensor.float}, "bias is float32"),
    ("linear", {"residual": first}, "residual has shape"),
    ("gated_linear", {"up_weight": cut(0, 16)}, "up_weight has shape"),
    ("linear_cross_entropy", {"target": torch.Tensor.int}, "target is torch.int32, but must be torch.int64"),
    ("linear_cross_entropy", {"target": first}, r"target has shape \[5\], but must have \[3, 5\]"),
    ("linear_cross_entropy", {"reduction": "max"}, "reduction is 'max'"),
    ("matmul", {"b": cut(1, 63)}, "a has shape .* and b"),
    ("matmul", {"b": cut(0, 2)}, "do not broadcast"),
    ("matmul", {"c": cut(0, 4)}, "c has shape"),
]


@pytest.mark.parametrize(("name", "changes", "message"), CASES, ids=[f"{case[0]} {case[2]}" for case in CASES])
def test_the_error_names_the_argument(device, name, changes, message):
    sample = sample_of(device, name)
    sample |= {key: change(sample[key]) if callable(change) else change for key, change in changes.items()}
    with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
        op(name)(**sample)


# These do a public op's work, and speak in its name.
NAMED_AS = dict.fromkeys(
    ["_flash_attention", "_flash_attention_backward", "_attention_forward", "_attention_backward"], "attention"
)
NAMED_AS |= {"_differentiable_attention": "attention", "_attention_append": "flash_attn_with_kvcache"}
FLASH_ATTN_NAMES = {"lengths": "cache_seqlens", "table": "cache_batch_idx.", "cos": "rotary_cos", "sin": "rotary_sin"}
NAMED_AS |= dict.fromkeys(["_experts", "_experts_forward"], "experts")
NAMED_AS |= dict.fromkeys(["_linear_cross_entropy", "_linear_count_targets"], "linear_cross_entropy")
NAMED_AS |= {"_linear_forward": "linear"}


def tensor_names(sample):
    return [key for key, value in sample.items() if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("spoil", [lambda x: x.to(torch.complex64), lambda x: x[None, None, None, None, ..., :0]])
def test_no_spoiled_tensor_gets_through(device, name, spoil):
    sample = sample_of(device, name)
    for key in tensor_names(sample):
        with pytest.raises(ValueError, match=NAMED_AS.get(name, name)):
            op(name)(**sample | {key: spoil(sample[key])})


@pytest.mark.parametrize("name", NAMES)
def test_storage_that_was_freed(device, name):
    """As FSDP and offloading leave a weight. The loss reads its x and its targets through torch's own ops first."""
    sample = sample_of(device, name)
    for key in {"weight", "bias"} & sample.keys() if name == "linear_cross_entropy" else tensor_names(sample):
        freed = sample[key].clone()
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed or resized" if name[0] == "_" else f": {key} .* freed or resized"):
            op(name)(**sample | {key: freed})


def test_storage_that_was_cut_short():
    gain = torch.ones(32)[16:]
    gain.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="weight needs 128 bytes, but its storage holds 64"):
        fusedops.layer_norm(torch.ones(3, 16), gain)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if len(tensor_names(samples("cpu")[name])) > 1])
def test_tensors_on_different_devices(name):
    sample = sample_of("cuda", name)
    for key in tensor_names(sample):
        told = FLASH_ATTN_NAMES.get(key, key) if name == "_attention_append" else key
        with pytest.raises(ValueError, match="on cpu and cuda" if "entropy" in name else f"{told} is on cpu"):
            op(name)(**sample | {key: sample[key].cpu()})


@pytest.mark.parametrize("name", PUBLIC)
def test_a_tensor_left_on_the_meta_device(name):
    sample = samples("cpu")[name]
    for key in tensor_names(sample):
        with pytest.raises(ValueError, match="on cpu and meta"):
            op(name)(**sample | {key: sample[key].to("meta")})


@pytest.mark.gpu
def test_what_a_card_cannot_run_is_refused_by_name():
    q = torch.randn(1, 1, 4, 16, device="cuda")
    assert fusedops.attention(*3 * [q.half()]).isfinite().all()
    for dtype in (torch.float32, torch.bfloat16):
        if not runs_attention("cuda", dtype):
            with pytest.raises(ValueError, match=f"{str(dtype).removeprefix('torch.')} attention needs an Ampere"):
                fusedops.attention(*3 * [q.to(dtype)])


@pytest.mark.parametrize("options", [{"dim": 7}, {"dim": 0}, {"base": 0.0}, {"dtype": torch.int32}])
def test_rotary_tables(options):
    with pytest.raises(ValueError, match=f"rotary_tables: {next(iter(options))} is"):
        fusedops.rotary_tables(torch.arange(4), **{"dim": 8} | options)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"mask": torch.ones(70, 70, dtype=torch.bool)}, "a boolean mask and a plan"),
        ({"mask": torch.ones(70, 70), "second_bias": torch.ones(70, 70)}, "at most two tensors"),
        ({"positions": torch.arange(70)}, "offsets go with positions"),
        ({"cu_seqlens_k": torch.arange(2)}, "packed sequences take two offsets"),
        ({"dropout_p": 0.5}, "dropout needs a seed"),
    ],
)
def test_attention_arguments_that_exclude_each_other(more, message):
    with pytest.raises(ValueError, match=message):
        op("_flash_attention")(**samples("cpu")["_flash_attention"] | more)


@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_failed_allocation_raises_what_torch_does(monkeypatch, with_gradient):
    """torch is asked for the same memory. If it then has some, the error is still its type."""
    x, shape = torch.ones(1, 1024, requires_grad=with_gradient).expand(2**29, 1024), []
    monkeypatch.setattr(torch, "empty", lambda sizes, **options: shape.extend([*sizes, options["device"]]))
    x = x[None].expand(2**10, -1, -1)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        fusedops.matmul(x, torch.ones(1024, 1024).expand(2**10, -1, -1))
    assert shape == [2**10, 2**29, 1024, 4, "cpu"]
    monkeypatch.undo()
    with pytest.raises(RuntimeError, match=f"you tried to allocate {2**51} bytes"):
        fusedops.matmul(x, torch.ones(1024, 1024).expand(2**10, -1, -1))
