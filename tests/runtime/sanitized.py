"""A small call of each kernel, with ragged edges everywhere. test_sanitizer.py runs it under compute-sanitizer."""

import torch
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops import _native
from fusedops.flash_attn import flash_attn_func, flash_attn_with_kvcache
from fusedops.ops.library import TYPE_NUMBERS
from tests.tensors import ints, offsets, runs_attention

ops = torch.ops.fusedops


def make(*shape, dtype=torch.float16):
    return torch.randn(shape).to("cuda", dtype)


def backward(function, *args, **options):
    args = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    results = tree_leaves(function(*args, **options))
    torch.autograd.backward(results, results)


def pages_and_other_heads():
    lengths = [ints(each, "cuda") for each in ([33, 0, 48], [-7, 2**31 - 1, 49])]
    tables = [ints(each, "cuda") for each in ([[4, 0, 2]] * 3, [[-1, 5, 2**31 - 1], [-(2**31), 0, 9], [1, 2, -1]])]
    k, v, rows, turn = make(5, 16, 1, 40), make(5, 16, 1, 24), make(150, 2, 40), make(20, 8)
    for used, table in zip(2 * lengths, [*tables, *tables[::-1]], strict=True):
        extras = {"seqused_k": used, "sinks": make(2), "return_lse": True}
        for queries, bound in [([1, 0, 3], 3), ([70, 1, 70], 3), ([70, 1, 70], 70), ([70, 1, 70], 1000)]:
            ends = offsets(queries, "cuda")
            fusedops.attention_varlen(rows, k, v, ends, None, bound, bound, block_table=table, **extras)
        backward(fusedops.attention_varlen, rows, rows, rows, ends, ends, 1000, 1000, **extras)
        new = make(3, 2, 2, 40), k, v, make(3, 2, 1, 40), make(3, 2, 1, 24), turn, turn, used
        flash_attn_with_kvcache(*new, block_table=table, alibi_slopes=make(3, 2).float())
        flash_attn_with_kvcache(*new, cache_batch_idx=table[:, 0])
    for dim, value_dim in [(20, 3), (168, 104), (264, 392)]:
        q, k, v = make(1, 70, 2, dim), make(1, 93, 1, dim), make(1, 93, 1, value_dim)
        backward(flash_attn_func, q, k, v)
        flash_attn_func(q[:, :1], k, v)


def experts():
    for tokens, width, inner in [(3, 72, 40), (150, 72, 136), (1100, 40, 24), (70, 21, 13)]:
        indices = torch.randint(-2, 5, (tokens, 2)).cuda()
        routed = make(tokens, width), indices, make(tokens, 2)
        backward(fusedops.experts, *routed, make(3, 2 * inner, width), make(3, width, inner), make(3, 2 * inner))
        fusedops.experts(
            *routed, make(3, width, 2 * inner).mT, make(3, inner, width).mT, None, make(3, width), "relu", True
        )
    ops._experts_choose(make(5, 41), 3, True, False, 0)


def number_formats():
    def numbers(*shape, stored=torch.float8_e4m3fn):
        return torch.randint(1, 100, shape, dtype=torch.uint8).view(stored).cuda()

    scale = make(136, 1, dtype=torch.float32)
    for rows, stored in [(3, torch.int8), (11, torch.float8_e4m3fn)]:
        weight = numbers(136, 144, stored=stored)
        ops._linear(make(rows, 144), weight, None, "silu", weight, gain=make(144), scale0=scale, scale1=scale[:1])
    ops._linear(make(70, 71), numbers(133, 71), None, "none", scale0=scale[:133])
    if _native.Card.of_device(0).arch == 90:
        x, x_scale, _ = ops._norm_float8(make(70, 144), None, None, None, 1e-5, False, 1, 0.0, True, True)
        ops._linear(x, numbers(136, 144), make(136), "none", scale0=scale, x_scale=x_scale, dtype=1)
        x = make(513, 132, dtype=torch.float32)
        fusedops.linear(x, make(901, 132, dtype=torch.float32), make(901, dtype=torch.float32))
        fusedops.gated_linear(x, *make(2, 132, 452, dtype=torch.float32).mT)


def adapters():
    for rows, rank in [(3, 5), (11, 16)]:
        own = {"adapter_a1": make(rank, 72, dtype=torch.float32), "adapter_b1": make(21, rank), "gain": make(72)}
        ops._linear(make(rows, 72), make(21, 72), None, "silu", make(21, 72), **own)
    for rows in (70, 2200) if _native.Card.of_device(0).arch == 90 else ():
        x, weight, own = make(rows, 72), make(2056, 72), {"adapter_x1": make(rows, 5), "adapter_b1": make(2056, 5)}
        ops._linear_forward(x, weight, None, "silu", weight, None, None, **own)
        ops._sibling_linear(x, weight, None, weight, None, **own)
        kept, turned = make(2, rows, 2056), make(72, 2056)
        ops._linear_activation_backward(x, *kept, "silu", False, False, turned, x[:, :8], turned[:8])


def main():
    adapters()
    number_formats()
    experts()
    pages_and_other_heads()
    mask, ends = (torch.rand(1, 1, 131, 203) > 0.3).cuda(), offsets([70, 0, 131], "cuda")
    bad = torch.tensor([-9, 2**31 - 1, 5, 900], dtype=torch.int32).cuda()
    for dim, dtype in [(40, torch.float16), (128, torch.float16), (40, torch.float32)]:
        if runs_attention("cuda", dtype):
            q, k, packed = (make(*shape, dim, dtype=dtype) for shape in [(1, 2, 131), (1, 1, 203), (210, 2)])
            fusedops.attention(q, k, k, mask, causal=True)
            fusedops.attention(q, k, k, bias=make(131, 203))
            fusedops.attention(q[:, :, :3], k, k, mask[:, :, :3], bias=make(3, 203))
            for sample_ends in (ends, bad):
                packing = sample_ends, torch.arange(-5, 205).cuda()
                plan = ops._packed_attention_plan(mask[..., :131].expand(3, -1, -1, -1), *packing, -9, 9)
                ops._packed_attention(
                    packed, packed, packed, *packing, 131, None, 0.0, -9, 9, *plan, make(131, 131), None
                )
            for query_ends, key_ends in [(ends, ends), (ends, bad), (bad, ends)]:
                for rows, longest in [(packed[:160], 131), (packed, 131), (packed, 1000)]:  # each size of tile
                    fusedops.attention_varlen(rows, rows, rows, query_ends, key_ends, longest, longest)
            fusedops.attention(q[:, :, :29], k[:, :, :31], k[:, :, :31], mask[:, :, :29, :31])
            fusedops.attention(q[:, :, :70], k[:, :, :93], k[:, :, :93], mask[:, :, :70, :93])
            backward(fusedops.attention, q, k, k, mask, causal=True, dropout_p=0.1)
            backward(fusedops.attention, q, k, k, make(131, 203))
            for query_ends, key_ends in [(ends, ends), (ends, bad), (bad, ends)]:
                backward(fusedops.attention_varlen, packed, packed, packed, query_ends, key_ends, 1000, 1000)
            backward(fusedops.attention_varlen, packed, packed, packed, bad, ends, 131, 131)
    ops._attention_kept_rows(make(3, 701) > 0)
    for keys in (1500, 9000):
        fusedops.attention(make(1, 7, 1, 40), make(1, 1, keys, 40), make(1, 1, keys, 40))
    many = make(70, 3, 200, 64)
    fusedops.attention(many, many, many)
    fusedops.attention(*3 * [many[:, :, :131]])
    fusedops.attention(many, many, many, causal=True)
    fusedops.attention(*3 * [many[:, :, :150]], bias=make(150, 150))
    for width in (72, 2056, 17001):
        backward(fusedops.add_layer_norm, make(5, width), make(5, width), make(width), make(width), dropout_p=0.1)
        x, (gate, scale, shift) = make(3, 5, width), make(3, 3, 1, width)
        ops._add_norm(x, x, None, None, 1e-5, True, 1, gate=gate, scale=scale, shift=shift)
        ops._norm_backward(x, x, None, x, None, None, 1e-5, True, 1.0, 0.0, 1, 1, None, None, gate, scale)
        ops._linear_activation_backward(make(5, width), make(5, width), make(5, width), "silu", True, True)
        target = torch.tensor([0, -100, width - 1, width, -1]).cuda()
        ops._linear_log_sums(make(5, width), target, -100)
        for softcap in (0.0, 30.0):
            ops._linear_loss(make(5, 17024), width, target, -100, make(5, dtype=torch.float32), softcap=softcap)
    ops._norm_rotary(make(2, 7, 120), make(120), 1e-5, 0.0, make(1, 7, 20), make(1, 7, 20))
    for pairs in (16, 5):
        fusedops.rotary(make(7, 3, 40), make(7, 1, 40), make(7, 1, pairs), make(7, 1, pairs))
    new, table, caches, slots = make(2, 3, 1, 40), make(1, 1, 1, 16), make(2, 2, 3, 5, 40), torch.tensor([4]).cuda()
    ops._cache_rotary(
        new, new, new, *caches, slots, table, table, False, False, TYPE_NUMBERS.index(new.dtype), make(40), make(40)
    )
    fusedops.linear(make(50, 520), make(133, 520), make(133))
    for rows in (3, 11):
        layers, table = (make(64, 520), None) * 3, make(1, 1, 32)
        ops._linear_cache_rotary(
            make(rows, 1, 520), *layers, *make(2, rows, 1, 5, 64), slots, table, table, x_gain=make(520)
        )
        ops._sibling_linear(make(rows, 72), make(21, 72), make(21), make(5, 72), None, gain=make(72))
    # racecheck crashes in the kernels that cuBLAS picks for aligned 16-bit products, so those go to our GEMM only.
    depth = 72 if _native.Card.of_device(0).arch == 90 else 71
    for rows, columns in [(50, 136), (70, 136), (70, 133), (2200, 2056)]:
        x, weight = make(rows, depth), make(columns, depth)
        fusedops.linear(x, weight, make(columns), activation="gelu", residual=make(rows, columns))
        fusedops.gated_linear(x, weight, weight)
        ops._linear_forward(x, weight, None, "silu", weight, None, None)
        ops._sibling_linear(x, weight, make(columns), weight[: 40 + columns % 8], None)
        ops._linear_add_norm(x, weight, None, make(rows, columns), make(columns), None, 1e-5, True)
        ops._linear_forward(x, weight, make(columns), "gelu", None, None, None)
    fusedops.linear(make(70, depth + 1472), make(136, depth + 1472), make(136))  # its depth is split
    for rows, dim in [(70, 64), (2200, 128)]:
        x, weight, table = make(1, rows, depth), make(16 * dim + 40, depth), make(1, rows, dim // 2)
        ops._linear_rotary(x, weight, *[None] * 5, table, table, 13, 3, make(dim), make(dim))
        outs, layers = make(3, 1, rows + 3, 2 * dim), (weight[: 2 * dim], None) * 3
        ops._linear_into(x, *layers, *outs, 3, table, table, 2, 2, interleaved=True)
    torch.cuda.synchronize()
    print("finished")


if __name__ == "__main__":
    main()
