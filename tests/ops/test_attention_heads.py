"""Large heads, odd heads, and a V head of another size than q's."""

import pytest
import torch

import fusedops
from fusedops import _native
from tests.accuracy import check_gradients, check_op
from tests.tensors import random

SIZES = [(192, 128), (64, 128), (128, 40), (32, 256), (512, 512), (264, 328), (384, 16), (20, 20), (100, 50)]
SIZES += [(5, 3), (1, 3)]
sizes = pytest.mark.parametrize(("dim", "value_dim"), SIZES)


@sizes
def test_prefill_and_decoding(qkv, dim, value_dim):
    for queries, keys in [(150, 203), (20, 29), (1, 700), (3, 70)]:
        check_op("attention", *qkv(queries, keys, dim, value_dim=value_dim), causal=True, return_lse=True)


@sizes
def test_gradients(qkv, device, dtype, dim, value_dim):
    inputs, name = qkv(131, 170, dim, batch=1, value_dim=value_dim), str(dtype).removeprefix("torch.")
    if device == "cpu" or _native.Card.of_device(0).attention_backward_fits(name, dim, value_dim):
        check_gradients("attention", *inputs, causal=True)
    else:
        with pytest.raises(ValueError, match="too little shared memory"):
            check_gradients("attention", *inputs)


@pytest.mark.slow_unless("bf16")
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (72, 20), (320, 320)])
def test_packed(packed, dim, value_dim):
    check_gradients("attention_varlen", *packed([70, 0, 150, 3], dim=dim, value_dim=value_dim, spare=5), causal=True)


@pytest.mark.slow_unless("bf16")
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (320, 320)])
def test_masks_and_more_work_than_sms(qkv, device, dtype, dim, value_dim):
    inputs = qkv(300, 300, dim, batch=6, heads=8, value_dim=value_dim)
    mask = torch.arange(300, device=device) < 60 * torch.arange(6, device=device).view(6, 1, 1, 1)
    check_op("attention", *inputs, mask)
    check_op("attention", *inputs, bias=random(300, 300, device=device, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (136, 40)])
def test_gradients_of_wide_heads_with_more_work_than_sms(qkv, device, dtype, dim, value_dim):
    if not _native.Card.of_device(0).attention_backward_fits(str(dtype).removeprefix("torch."), dim, value_dim):
        pytest.skip("the card has too little shared memory")
    inputs = qkv(300, 400, dim, batch=6, heads=16, kv_heads=8, value_dim=value_dim)
    mask = torch.arange(400, device=device) < 70 * torch.arange(6, device=device).view(6, 1, 1, 1)
    for options in {"mask": mask}, {"bias": random(300, 400, device=device, dtype=dtype)}, {"softcap": 5.0}:
        check_gradients("attention", *inputs, causal=True, **options)


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("value_dim", [12, 300])
def test_a_row_with_no_key_takes_its_own_result_at_v_s_size(qkv, device, queries, value_dim):
    rows, hidden = torch.randn(2, 2, 1, value_dim, device=device), torch.zeros(203, dtype=torch.bool, device=device)
    out = torch.ops.fusedops._flash_attention(*qkv(queries, value_dim=value_dim), mask=hidden, empty_rows=rows)[0]
    assert torch.equal(out, rows.repeat_interleave(2, 1).to(out.dtype).expand_as(out))


def test_the_limit(qkv):
    for too_large in ({"dim": 513, "value_dim": 8}, {"value_dim": 513}):
        with pytest.raises(ValueError, match="head size is 513, but must be from 1 to 512"):
            fusedops.attention(*qkv(**too_large))
