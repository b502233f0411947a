"""An encoder layer built from explicit calls, on sequences packed end to end with no padding."""

import itertools

import torch
from torch import Tensor, nn

import fusedops


class EncoderLayer(nn.Module):
    """Post-norm, like BERT's, with rotary positions."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, offsets: Tensor, longest: int, cos: Tensor, sin: Tensor) -> Tensor:
        # q, k and v stay slices of one projection: nothing is copied.
        q, k, v = self.qkv(x).view(len(x), 3, self.heads, -1).unbind(1)
        fusedops.rotary_(q, k, cos, sin)
        attended = fusedops.attention_varlen(q, k, v, offsets, offsets, longest, longest).flatten(1)
        x, _ = fusedops.add_layer_norm(self.out(attended), x, self.first_norm.weight, self.first_norm.bias)
        hidden = fusedops.linear(x, self.up.weight, self.up.bias, activation="gelu")
        return fusedops.add_layer_norm(self.down(hidden), x, self.second_norm.weight, self.second_norm.bias)[0]

    def encode(self, sequences: list[Tensor]) -> tuple[Tensor, ...]:
        x, lengths = torch.cat(sequences), [len(sequence) for sequence in sequences]
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=x.device)
        positions = torch.cat([torch.arange(length, device=x.device) for length in lengths])
        cos, sin = fusedops.rotary_tables(positions[:, None], x.shape[1] // self.heads)
        return self(x, offsets, max(lengths), cos, sin).split(lengths)


@torch.no_grad()
def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    layer = EncoderLayer(width=768, heads=12).to(device, dtype)
    sequences = [torch.randn(length, 768, device=device, dtype=dtype) for length in (5, 300, 41)]
    for sequence, packed in zip(sequences, layer.encode(sequences), strict=True):
        [alone] = layer.encode([sequence])
        print(f"{len(sequence):3} tokens: packed and alone differ by at most {(packed - alone).abs().max():.1e}")


if __name__ == "__main__":
    main()
