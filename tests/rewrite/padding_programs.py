"""Seeded random programs around a padded self-attention: its masks, and whatever may read its result.

The batch, the length and the width start out equal, so that no shape can stand in for a proof.
"""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F

WIDTH = 8
LOWEST = torch.finfo(torch.float32).min


def offsets(x):
    places = torch.arange(x.shape[-2], device=x.device)
    return places - places[:, None]


BANDS = {
    "full": lambda keys, q: keys,
    "causal": lambda keys, q: keys & (offsets(q) <= 0),
    "window": lambda keys, q: keys & (offsets(q).abs() <= 1),
    "strictly earlier": lambda keys, q: keys & (offsets(q) < 0),
    "stripes": lambda keys, q: keys & (offsets(q) % 2 == 1),
}
BIASES = {
    "none": lambda s, t: s,
    "learned": lambda s, t: s + F.embedding(offsets(s).clamp(-3, 3) + 3, t.table[:, :1]).permute(2, 0, 1),
    "hides the diagonal": lambda s, t: s + (offsets(s) == 0) * -1e9,
}
FILLS = {
    "sdpa": None,
    "filled": lambda s, shown: s.masked_fill(~shown, -1e9),
    "added": lambda s, shown: s + (1 - shown.float()) * -1e4,
    "added lowest": lambda s, shown: s + torch.where(shown, 0.0, LOWEST),
}


def attention(rng):
    band, bias = rng.choices(list(BANDS), [6, 4, 3, 1, 1])[0], rng.choices(list(BIASES), [6, 2, 1])[0]
    fill = rng.choice(list(FILLS))

    def attend(queries, keys, real, t):
        q, k, v = (F.linear(x, t.w[i])[:, None] for i, x in enumerate((queries, keys, keys)))
        shown = BANDS[band](real[:, None, None], q)
        if fill == "sdpa":
            return F.scaled_dot_product_attention(q, k, v, shown)[:, 0]
        return (FILLS[fill](BIASES[bias](q @ k.mT / 3, t), shown).softmax(-1) @ v)[:, 0]

    return f"{fill}, {band}, bias {bias}", attend


def samples(h):
    return torch.arange(h.shape[0], device=h.device)


# Each keeps [some samples, some tokens, width].
MOVES = {
    "nothing": lambda h, t: h,
    "drop the first": lambda h, t: h[:, 1:],
    "drop the last": lambda h, t: h[:, :-1],
    "last two": lambda h, t: h[:, -2:],
    "every other": lambda h, t: h[:, 1::2],
    "by the length": lambda h, t: h[:, h.size(1) - 1 :],
    "narrow": lambda h, t: h.narrow(1, -1, 1),
    "one sample": lambda h, t: h[1:2],
    "flip": lambda h, t: h.flip(1),
    "roll": lambda h, t: h.roll(1, 1),
    "swap": lambda h, t: h.transpose(0, 1),
    "a list": lambda h, t: h[:, [0, -1]],
    "head": lambda h, t: F.linear(h, t.w[3]).tanh(),
}
PICKS = {
    "first": lambda h, t: h[:, 0],
    "last": lambda h, t: h[:, -1].exp(),
    "flattened": lambda h, t: h.flatten(0, 1)[-1],
    "one number": lambda h, t: h.reshape(-1)[-3],
    "computed": lambda h, t: h[samples(h), t.labels[0, :1].abs() % h.shape[1]],
    "gathered": lambda h, t: h.gather(1, (samples(h) % h.shape[1])[:, None, None].expand(-1, 1, WIDTH)),
    "index_select": lambda h, t: h.flatten(0, 1).index_select(0, samples(h)),
    "by the data": lambda h, t: h[samples(h), h[..., 0].argmin(1)] * 0 + h[:, -1],
    "sum": lambda h, t: h.sum(1),
}
READERS = {
    "masked mean": lambda h, t: (h * t.real[..., None]).sum(1) / (t.real.sum(1, keepdim=True) + 1),
    "another mask": lambda h, t: (h * (t.labels > 2)[..., None]).sum(1),
    "masked maximum": lambda h, t: h.masked_fill(~t.real[..., None], -50.0).amax(1),
    "learned weights": lambda h, t: (h * t.gate[..., None]).sum(1),
    "masked, then mixed": lambda h, t: ((m := h * t.real[..., None]) + m.flip(1)).tanh().sum(0),
    "shifted slices": lambda h, t: h[:, 1:] - h[:, :-1],
    "first added to all": lambda h, t: ((h + h[:, :1]) * t.real[..., None]).sum(1),
    "mask added": lambda h, t: h.sum(-1) + (1 - t.real.float()) * -1e4,
    "lowest added": lambda h, t: h.sum(-1) + (1 - t.real.float()) * -1e35,
    "filled by another mask": lambda h, t: h.masked_fill((t.labels > 2)[..., None], 7.0),
    "cumsum": lambda h, t: h.cumsum(1),
}


def written(labels):
    labels = labels.clone()
    labels[:, 0] = -100
    return labels


def soft(labels):
    return F.one_hot(labels.clamp(min=0), WIDTH) * (labels >= 0)[..., None].float()


LOSSES = {
    "flat": lambda h, y, **how: F.cross_entropy(h.flatten(0, 1), y.flatten(), **how),
    "classes second": lambda h, y, **how: F.cross_entropy(h.transpose(1, 2), y, **how),
    "sequence first": lambda h, y, **how: F.cross_entropy(h.transpose(0, 1).flatten(0, 1), y.T.flatten(), **how),
    "shifted": lambda h, y, **how: F.cross_entropy(h[:, :-1].reshape(-1, WIDTH), y[:, 1:].flatten(), **how),
    "shifted, classes second": lambda h, y, **how: F.cross_entropy(h[:, :-1].mT, y[:, 1:], **how),
    "written": lambda h, y, **how: F.cross_entropy(h.flatten(0, 1), written(y).flatten(), **how),
    "soft": lambda h, y, **how: F.cross_entropy(h.flatten(0, 1), soft(y).flatten(0, 1), **how),
    "smoothed": lambda h, y, **how: F.cross_entropy(h.flatten(0, 1), y.flatten(), label_smoothing=0.2, **how),
    "nll": lambda h, y, **how: F.nll_loss(h.log_softmax(-1).flatten(0, 1), y.flatten(), **how),
    "over the tokens": lambda h, y, **how: F.cross_entropy(h[..., 0], y[:, 0].clamp(0, 1), **how),
}


def picker(rng):
    moves, pick = rng.choices(list(MOVES), k=rng.randint(0, 2)), rng.choice([*PICKS, None])
    if pick is None:  # the rest may be all the tokens in their order, which may show zeros
        moves.append("last two")
    if moves[:2] in ([a, b] for a in ("by the length", "narrow", "swap", "one sample") for b in MOVES):
        moves = [moves[0], "last two"]  # a slice of one row could be empty

    def read(h, t):
        for move in moves:
            h = MOVES[move](h, t)
        return PICKS[pick](h, t) if pick else h

    return f"{moves}, then {pick}", read


def loss(rng):
    form, reduction = rng.choice(list(LOSSES)), rng.choice(["mean", "sum", "none"])
    has_head, ignores_padding = rng.random() < 0.5, rng.random() < 0.5

    def read(h, t):
        labels = t.labels.masked_fill(~t.real, -100) if ignores_padding else t.labels
        return LOSSES[form](F.linear(h, t.w[3]) if has_head else h, labels, reduction=reduction)

    return f"{form} loss, {reduction}, {has_head=}, {ignores_padding=}", read


def cross_attention(rng):
    (name, attend), role, same_mask = attention(rng), rng.choice(["keys", "keys", "queries"]), rng.random() < 0.6

    def read(h, t):
        real = t.real if same_mask else t.labels > 2
        return attend(t.other, h, real, t) if role == "keys" else attend(h, t.other, real, t)

    def read_real_queries(h, t):
        return read(h, t) * t.real[..., None]

    return f"cross-attention as {role} ({name}), {same_mask=}", read if role == "keys" else read_real_queries


def other_reader(rng):
    name = rng.choice(list(READERS))
    return name, READERS[name]


STARTS = {
    "self": lambda t: (t.x, t.x),
    "embedded": lambda t: (F.embedding(t.labels.clamp(min=0), t.w[3]),) * 2,
    "two texts": lambda t: (t.other, t.x),
    "two texts, stacked": lambda t: F.linear(torch.stack([t.other, t.x]), t.w[3]).unbind(),
    "reversed queries": lambda t: (t.x.flip(1), t.x),
}


@dataclass
class Program:
    """`function` returns the hidden states, or None, and then results that must equal eager's everywhere."""

    text: str
    function: object
    dynamic: bool
    trains: bool

    @staticmethod
    def of(seed):
        rng = random.Random(seed)
        start = rng.choices(list(STARTS), [10, 4, 1, 1, 1])[0]
        (name, attend), layers, returns_states = attention(rng), rng.randint(1, 2), rng.random() < 0.5
        makers = rng.choices([picker, loss, cross_attention, other_reader], [3, 3, 2, 2], k=rng.choice([1, 1, 2]))
        readers = [make(rng) for make in makers]
        is_self = start in ("self", "embedded")

        def function(t):
            queries, keys = STARTS[start](t)
            h = attend(queries, keys, t.real, t)
            if layers == 2 and is_self:
                h = F.layer_norm(h + keys, [WIDTH])
                h = attend(h, h, t.real, t)
            results = [read(h, t) for _, read in readers]
            return (h if returns_states else None, results) if is_self else (None, [*results, h])

        text = "; ".join([f"seed {seed}", start, f"{layers} x ({name})", *(text for text, _ in readers)])
        return Program(text, function, dynamic=rng.random() < 0.3, trains=rng.random() < 0.5)

    def inputs(self, device, batch=WIDTH, length=WIDTH):
        """Padding on the right, on the left, throughout, nowhere, and in holes."""
        real, places = torch.rand(batch, length) > 0.5, torch.arange(length)
        real[0], real[1], real[2], real[3] = places < 3, places >= length - 3, False, True
        labels = torch.randint(WIDTH, (batch, length)).masked_fill(torch.rand(batch, length) > 0.6, -100)
        x, other = torch.randn(2, batch, length, WIDTH)
        floats = {"x": x, "other": other, "w": torch.randn(4, WIDTH, WIDTH) / math.sqrt(WIDTH)}
        floats |= {"table": torch.randn(7, 2), "gate": real * torch.rand(batch, length)}
        floats = {name: each.to(device).clone().requires_grad_(self.trains) for name, each in floats.items()}
        return SimpleNamespace(**floats, real=real.to(device), labels=labels.to(device))
