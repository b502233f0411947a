"""The stored programs. Each folder here holds those that one release saved, and is never made again.

To add one, install that release beside the oldest torch that it supports, and run `python programs.py FOLDER`.
"""

import sys
import zipfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch._inductor import cpp_builder

import fusedops

WIDTH, HEADS = 16, 2


def inputs():
    x, weights, gains = torch.randn(2, 9, WIDTH), torch.randn(6, WIDTH, WIDTH) / 4, torch.randn(2, WIDTH)
    real = torch.arange(9) < torch.tensor([[9], [4]])
    return x, real, torch.randn(9, WIDTH // HEADS // 2), list(map(torch.clone, weights)), list(map(torch.clone, gains))


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class Layer(torch.nn.Module):
    """In plain PyTorch, for the rewrite. Its weights are inputs, so that any values will do."""

    def forward(self, x, real, angles, weights, gains):
        def rotate(y):
            a, b = y.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        cos, sin = angles.cos(), angles.sin()
        q, k, v = (heads(F.linear(x, weight)) for weight in weights[:3])
        y = F.scaled_dot_product_attention(rotate(q), rotate(k), v, real[:, None, None])
        x = x + F.linear(y.transpose(1, 2).flatten(2), weights[3])
        h = F.layer_norm(x, [WIDTH], *gains)
        y = F.rms_norm(x + F.silu(F.linear(h, weights[4])) * F.linear(h, weights[5]), [WIDTH], gains[0], 1e-6)
        return y * real[..., None]


class ExplicitLayer(torch.nn.Module):
    """The same, in public ops."""

    def forward(self, x, real, angles, weights, gains):
        q, k, v = (heads(fusedops.linear(x, weight)) for weight in weights[:3])
        q, k = fusedops.rotary(q, k, angles.cos()[None, None], angles.sin()[None, None])
        y = fusedops.attention(q, k, v, real[:, None, None]).transpose(1, 2).flatten(2)
        h, x = fusedops.add_layer_norm(fusedops.matmul(y, weights[3].T), x, *gains)
        return fusedops.add_rms_norm(fusedops.gated_linear(h, *weights[4:]), x, gains[0])[0] * real[..., None]


def export(model, **options):
    program = torch.export.export(model, inputs())
    if isinstance(model, Layer):
        fusedops.rewrite(program, **options)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def package(program, path):
    """For any x86-64 processor, and without the generated sources, which loading does not need."""
    flags = cpp_builder._get_optimization_cflags

    def portable_flags(*args, **kwargs):
        compiler, linker = flags(*args, **kwargs)
        return [flag for flag in compiler if flag != "march=native"], linker

    with mock.patch.object(cpp_builder, "_get_optimization_cflags", portable_flags):
        torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs={"cpp.simdlen": 1})
    with zipfile.ZipFile(path) as archive:
        kept = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".cpp")}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in kept.items():
            archive.writestr(name, data)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with torch.no_grad():
        torch.export.save(export(ExplicitLayer()), folder / "explicit.pt2")
        torch.export.save(export(Layer()), folder / "rewritten.pt2")
        torch.export.save(export(Layer(), skip_padding=True), folder / "packed.pt2")
        package(export(Layer()), folder / "rewritten_aoti.pt2")
        package(export(Layer(), skip_padding=True), folder / "packed_aoti.pt2")
