"""A training forward with labels makes its logits only for a reader."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32
from torch import nn

import fusedops
from fusedops.deferred import DeferredLogits
from tests.training.harness import assert_trains_like_eager, labelled, step

CLASSES, WIDTH = 50, 16


class Head(nn.Module):
    def __init__(self, finish=lambda logits: logits):
        super().__init__()
        self.embedding, self.head, self.finish = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES), finish
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        x = self.embedding(ids).sin()
        logits = self.finish(self.head(x))
        return F.cross_entropy(logits.float().flatten(0, 1), ids.flatten()), logits, x


@pytest.fixture
def heads(device):
    """An optimized model and an eager one, each with its results."""

    def make(*finish, dtype=torch.float32):
        eager, ids = Head(*finish).to(device, dtype), torch.randint(CLASSES, (3, 7), device=device)
        return [(model, *model(ids)) for model in (fusedops.optimize(copy.deepcopy(eager)), eager)]

    return make


def is_waiting(logits):
    return isinstance(logits, DeferredLogits) and not logits.source.is_computed()


@pytest.mark.slow_unless("gemma2|bert")
@pytest.mark.parametrize("skip_padding", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "bert", "t5"])
def test_models(device, name, skip_padding):
    model, inputs = labelled(name, device)
    inputs |= {"num_items_in_batch": torch.tensor(70, device=device)} if name in ("llama", "gemma2") else {}
    eager = copy.deepcopy(model)
    fusedops.optimize(model, skip_padding=skip_padding)
    assert_trains_like_eager(step(model, model, inputs), eager, inputs)
    logits, shown = model(**inputs).logits, inputs["labels"] != -100
    assert is_waiting(logits)
    torch.testing.assert_close(logits[shown], eager(**inputs).logits[shown], atol=1e-4, rtol=1e-4)


@pytest.mark.inductor
def test_a_step_under_autocast_makes_no_logits(device):
    model, inputs = labelled("llama", device, sizes={"num_hidden_layers": 1})
    eager, kept = copy.deepcopy(model), []
    fusedops.optimize(model)

    def run(**inputs):
        kept.append(convert_to_fp32(model(**inputs)))
        return kept[0]

    assert_trains_like_eager(step(run, model, inputs, torch.bfloat16), eager, inputs, torch.bfloat16)
    logits = kept[0].logits
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((4, 37, 100), torch.float32, True)
    assert is_waiting(logits) and is_waiting(logits.detach())


def test_evaluation_and_a_forward_without_labels_return_plain_logits(device):
    model, inputs = labelled("llama", device, sizes={"num_hidden_layers": 1})
    fusedops.optimize(model)
    assert type(model(**inputs | {"labels": None}).logits) is torch.Tensor
    with torch.no_grad():
        assert type(model(**inputs).logits) is torch.Tensor


FINISHES = {
    "scale": (lambda z: 0.25 * z, True),
    "softcap": (lambda z: torch.tanh(z / 3) * 3, True),
    "both, in fp32": (lambda z: (z.float() * 0.5).tanh() * -4.0, True),
    "capped twice": (lambda z: z.tanh().tanh(), False),
    "a factor of zero": (lambda z: z * 0, False),
    "shifted": (lambda z: z + 1, False),
    "read twice": (lambda z: z * z, False),
    "a factor for each class": (lambda z: z * torch.arange(CLASSES, device=z.device), False),
}


@pytest.mark.parametrize("name", FINISHES)
def test_a_second_loss_on_the_logits_has_its_gradient(heads, name):
    finish, is_deferred = FINISHES[name]
    found = []
    for model, loss, logits, _ in (both := heads(finish)):
        with torch.no_grad():
            logits.sum()
        (loss + logits[:, 1:].square().mean()).backward()
        found.append([loss, logits + 0, *(x.grad for x in model.parameters())])
    assert isinstance(both[0][2], DeferredLogits) == is_deferred
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def saved_and_loaded(x):
    torch.save(x.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written_after_a_cast(x):
    wide, alias = x.double(), x.detach()
    x[:, 0] = 1
    return torch.stack([wide, alias.double(), x.double()])


READERS = {
    "a function of its own": Doubled.apply,
    "list": lambda x: torch.tensor(x.tolist()),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "data": lambda x: x.data + 0,
    "file": saved_and_loaded,
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "in place": lambda x: x.mul_(3) + 0,
    "written after a cast": written_after_a_cast,
    "compiled": lambda x: torch.compile(lambda y: y.softmax(-1), backend="aot_eager")(x),
}


@pytest.mark.parametrize("name", READERS)
def test_readers(heads, name):
    found = []
    for model, _, logits, _ in heads():
        if (result := READERS[name](logits)).requires_grad:
            result.square().sum().backward()
        found.append([result, model.head.weight.grad])
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-4)


def test_printing_and_an_address_read_them(heads):
    (_, _, logits, _), _ = heads()
    assert repr(logits).startswith("tensor([[[") and logits.data_ptr() == logits.computed().data_ptr() != 0


def stepped(model, loss, _):
    loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "step": ("weight", stepped),
    "data": ("weight", lambda model, *_: model.head.weight.data[3, 5].add_(1)),
    "bias": ("bias", lambda model, *_: model.head.bias.data.mul_(2)),
    "type": ("weight", lambda model, *_: model.double()),
    "freed": ("weight", lambda model, *_: model.head.weight.untyped_storage().resize_(0)),
    "input": ("input", lambda _model, _loss, x: x.detach().zero_()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_read_after_the_head_has_changed_raises(heads, name):
    (model, loss, logits, x), (_, _, expected, _) = heads(dtype=torch.bfloat16)
    changed, change = CHANGES[name]
    wide, kept = logits.float(), logits.float().clone()
    change(model, loss, x)
    for stale in (logits, wide):
        with pytest.raises(RuntimeError, match=f"the head's {changed} has changed"):
            stale.argmax()
    torch.testing.assert_close(kept, expected.float(), atol=0, rtol=0)
