"""A seeded generator of blocks that differ from a fusable one by an axis, a constant, an order or a user.

All axes have one size, so that no shape check can tell. Fused or not, the result must be eager's.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.accuracy import assert_accurate, widen
from tests.rewrite.harness import Rewritten
from tests.tensors import need_attention

SIZE = 8


class Choices:
    """Answers each question with its usual answer, but for the few that the seed picks."""

    def __init__(self, changes):
        self.changes, self.asked, self.escaped = changes, 0, []

    def __call__(self, usual, *others):
        self.asked += 1
        return others[self.changes[self.asked] % len(others)] if self.asked in self.changes else usual

    def axis(self, usual):
        return self(usual, *(axis for axis in (-1, -2, -3) if axis != usual))

    def order(self, a, b):
        return self((a, b), (b, a), (a, a))

    def use(self, x):
        """The value may also be returned, be changed in place, or have two axes swapped."""
        how = self(None, "returned", "written", "swapped")
        if how == "returned":
            self.escaped.append(x)
        elif how == "written":
            x[0].mul_(0.5)
        return x.transpose(-2, -3) if how == "swapped" else x


def norm(pick, x, gain):
    if pick(False, True):
        x = x - x.mean(pick.axis(-1), keepdim=True)
    spread = pick.use(x).pow(pick(2, 4)).mean(pick.axis(-1), keepdim=pick(True, False))
    scaled = pick.use(x * (spread + pick(0.1, 0.0, 2.0)).pow(pick(-0.5, -1.0, 0.5)))
    return pick.use(scaled * (pick(gain, gain[:, None], gain[:1]) + pick(0, 1)))


def rotate(pick, x, cos, sin):
    a, b = pick.order(*x.chunk(2, -1))
    turned = torch.cat(pick.order(-b if pick(True, False) else b, a), -1)
    cos, sin = pick.order(cos, sin)
    return pick.use(torch.add(x * cos, pick.use(turned) * sin, alpha=pick(1, -1)))


def attention(pick, x, weights, gains, mask):
    q, k, v = (pick.use(F.linear(x, weight)) for weight in weights[:3])
    q, k = (rotate(pick, norm(pick, y, gain), *weights[3:5]) for y, gain in zip((q, k), gains, strict=False))
    q, k = pick.order(q, k)
    scores = pick(q @ k.mT, q @ k, torch.einsum("bhqd,bhkd->bhkq", q, k), torch.einsum("bqhd,hbkd->bhqk", q, k))
    scores = pick.use(scores * pick(0.3, -0.3, 1.0))
    at = torch.arange(SIZE, device=x.device)
    key, query = pick.order(at, at[:, None])
    band = (key <= query + pick(0, 1, -1)) & (key > query - pick(4, 3, 1))
    visible = pick(band & mask, band | mask, band & ~mask, band & mask.mT, band)
    scores = pick.use(scores.masked_fill(~visible, pick(-1e35, -1e9, -3.0, 0.0)) + pick(0, 1, weights[5]))
    weighed = pick.use(scores.softmax(pick.axis(-1)))
    return pick.use(pick(weighed @ v, weighed.mT @ v, v @ weighed, weighed @ v.mT))


def feed_forward(pick, x, weights, gains):
    h = pick.use(F.linear(x, weights[0], pick(gains[0], None)) + pick(0, 0.5, gains[1][:, None]))
    inner = pick(math.sqrt(2 / math.pi), 0.8) * (h + pick(0.044715, 0.045) * h ** pick(3, 2))
    gate = pick.use(pick(0.5, 0.51) * h * (pick(1, 2) + torch.tanh(inner)))
    return pick.use(gate * pick.use(F.linear(pick(x, gate), weights[1])))


def block(pick, x, weights, gains, mask):
    total = pick.use(torch.add(*pick.order(attention(pick, x, weights, gains, mask), x), alpha=pick(1, 2)))
    return total + feed_forward(pick, norm(pick, total, gains[2]), weights[6:], gains), *pick.escaped


def run(changes, device, backend):
    def function(*inputs):
        return block(Choices(changes), *inputs)

    need_attention(device, torch.float32)
    shapes = [SIZE] * 4, (SIZE, SIZE, SIZE), (3, SIZE)
    x, weights, gains = (torch.randn(shape, device=device) for shape in shapes)
    inputs = x, weights / 2, gains, torch.rand(SIZE, 1, 1, SIZE, device=device) > 0.2
    actual = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return actual, function(*inputs), function(*widen(inputs))


def changes_for(seed):
    """Every question is changed in turn, alone at first and then with up to two others."""
    usual = Choices({})
    block(usual, *(torch.ones(shape) for shape in ([SIZE] * 4, [SIZE] * 3, (3, SIZE))), torch.ones(1, SIZE) > 0)
    draw = random.Random(seed)
    questions = [seed % usual.asked + 1, *draw.sample(range(1, usual.asked + 1), min(seed // usual.asked, 2))]
    return {question: draw.randrange(12) for question in questions}


def test_the_usual_block_is_all_fused(device):
    backend = Rewritten()
    assert_accurate(*run({}, device, backend))
    assert backend.report.fused == {"attention": 1, "norm": 3, "rotary": 1, "linear": 1}, str(backend.report)


def assert_same(actual, eager, exact):
    """A changed block can be ill-conditioned at a few points, so the error is taken over whole tensors."""
    for ours, theirs, truth in zip(actual, eager, exact, strict=True):
        assert ours.stride() == theirs.stride() and torch.equal(ours.isfinite(), theirs.isfinite())
        ours, theirs, truth = (x[theirs.isfinite()].double() for x in (ours, theirs, truth))
        step = torch.finfo(torch.float32).eps * truth.norm()
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + step


@pytest.mark.slow_unless(r"-1?\d$")
@pytest.mark.parametrize("seed", range(180))
def test_a_near_miss_gives_eagers_result(device, seed):
    assert_same(*run(changes_for(seed), device, Rewritten()))
