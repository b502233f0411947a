import pytest
import torch
import torch.nn.functional as F


@pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
@pytest.mark.parametrize(
    "shape", [(0, 5), (3, 0), (1, 1), (7, 1), (5, 37), (1, 1023), (1, 1025), (64, 512), (70001, 3), (3, 200003)]
)
def test_the_kept_rows_are_numbered_in_order(device, shape, share):
    kept = share > torch.rand(shape[::-1], device=device).T
    samples, positions, slots, offsets = torch.ops.fusedops._attention_kept_rows(kept)
    assert torch.equal(torch.stack([samples, positions], 1), kept.nonzero())
    assert torch.equal(slots, kept.flatten().cumsum(0).view(shape) - 1)
    assert torch.equal(offsets, F.pad(kept.sum(1).cumsum(0), [1, 0]).int())


def test_a_small_batch_keeps_every_row(device):
    kept, number = torch.rand(5, 37, device=device) < 0.5, torch.ops.fusedops._attention_kept_rows
    torch.testing.assert_close(number(kept, kept.numel() + 1), number(torch.ones_like(kept)))
    torch.testing.assert_close(number(kept, kept.numel()), number(kept))
