"""Each op in plain PyTorch, with the op's own signature. It computes in its inputs' type."""

import itertools
import math

import torch
import torch.nn.functional as F

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "gelu_sigmoid": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


def attention(
    q,
    k,
    v,
    mask=None,
    scale=None,
    causal=False,
    window_left=-1,
    window_right=-1,
    softcap=0.0,
    bias=None,
    factors=1,
    sinks=None,
    return_lse=False,
    alibi_slopes=None,
):
    """`factors` multiply the weights, as dropout does."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask

    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs()
    right = 0 if causal else window_right
    if window_left >= 0:
        scores = scores.masked_fill(ahead < -window_left, -math.inf)
    if right >= 0:
        scores = scores.masked_fill(ahead > right, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    out = (scores.softmax(-1).masked_fill(empty, 0)[..., :keys] * factors).to(v.dtype) @ v
    if not return_lse:
        return out
    lse = scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)
    return out, lse.masked_fill(empty[..., 0], -math.inf)


def attention_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    seqused_k=None,
    block_table=None,
    return_lse=False,
    alibi_slopes=None,
    **options,
):
    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    lse = q.new_full((q.shape[1], len(q)), -math.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    for index, ends in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        queries, used = slice(*ends), None if seqused_k is None else int(seqused_k[index])
        if block_table is None:
            own = [x[slice(*cu_seqlens_k[index : index + 2].tolist())] for x in (k, v)]
        else:
            own = [x[block_table[index, : -(-used // x.shape[1])]].flatten(0, 1) for x in (k, v)]
        heads_first = (x.transpose(0, 1)[None] for x in (q[queries], own[0][:used], own[1][:used]))
        slopes = alibi_slopes[index] if alibi_slopes is not None and alibi_slopes.dim() == 2 else alibi_slopes
        rows, sums = attention(*heads_first, return_lse=True, alibi_slopes=slopes, **options)
        out[queries], lse[:, queries] = rows[0].transpose(0, 1), sums[0]
    return (out, lse) if return_lse else out


def rms_norm(x, weight, bias=None, eps=1e-6, centered=False):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if centered:
        wide = wide - wide.mean(-1, keepdim=True)
    y = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def layer_norm(x, weight, bias=None, eps=1e-5):
    return rms_norm(x, weight, bias, eps, centered=True)


def add_layer_norm(x, residual, *args, **options):
    return layer_norm(x + residual, *args, **options), x + residual


def add_rms_norm(x, residual, *args, **options):
    return rms_norm(x + residual, *args, **options), x + residual


def rotary(q, k, cos, sin, interleaved=False):
    pairs = cos.shape[-1]
    firsts = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    seconds = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)

    def turn(x):
        y, a, b = x.clone(), x[..., firsts], x[..., seconds]
        y[..., firsts], y[..., seconds] = a * cos - b * sin, b * cos + a * sin
        return y

    return turn(q), turn(k)


def linear(x, weight, bias=None, activation="none", residual=None):
    y = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return y if residual is None else y + residual


def gated_linear(x, gate_weight, up_weight, activation="silu"):
    return linear(x, gate_weight, activation=activation) * F.linear(x, up_weight)


def gate(product, inner, activation="silu", interleaved=False, limit=0.0, up_offset=0.0):
    if product.shape[-1] == inner:
        return ACTIVATIONS[activation](product.clamp(max=limit) if limit else product)
    first, up = (product[..., ::2], product[..., 1::2]) if interleaved else product.chunk(2, -1)
    if limit:
        first, up = first.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](first) * (up + up_offset)


def experts(x, indices, weights, gate_up_weight, down_weight, gate_up_bias=None, down_bias=None, **options):
    rows = x.new_zeros(*indices.shape, x.shape[1])
    biases = ([None] * len(down_weight) if each is None else each.unbind() for each in (gate_up_bias, down_bias))
    for expert, (up, down, up_bias, bias) in enumerate(
        zip(gate_up_weight.unbind(), down_weight.unbind(), *biases, strict=True)
    ):
        tokens, choices = torch.where(indices == expert)
        made = F.linear(gate(F.linear(x[tokens], up, up_bias), down.shape[1], **options), down, bias)
        rows[tokens, choices] = made.to(rows.dtype)
    return (rows * weights[..., None]).sum(1).to(x.dtype)


def linear_cross_entropy(x, weight, target, bias=None, ignore_index=-100, reduction="mean", scale=1.0, softcap=0.0):
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32)).reshape(-1, len(weight)) * scale
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    loss = F.cross_entropy(logits, target.flatten(), ignore_index=ignore_index, reduction=reduction)
    return loss.view(target.shape) if reduction == "none" else loss


def matmul(a, b, bias=None, c=None, alpha=1.0, beta=0.0, activation="none"):
    y = alpha * (a @ b)
    y = y if c is None or beta == 0 else y + beta * c
    return ACTIVATIONS[activation](y if bias is None else y + bias)
