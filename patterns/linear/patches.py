"""A convolution over patches that do not overlap, as image and video transformers start with. It is one product."""

import math

import torch
from torch.fx import Node

from fusedops.ops.library import native
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import arguments, aten, value
from fusedops.refusal import expect

AXES: dict[object, int] = {aten.conv2d.default: 2, aten.conv3d.default: 3}
# cuDNN's kernels suit small windows over many channels, and are slow on the reverse.
LARGE_PATCH, FEW_CHANNELS = 64, 16


def is_slow_in_cudnn(convolution: Node) -> bool:
    return value(convolution).is_cuda and value(convolution).dtype != torch.float32


def patches_as_rows(edit: Edit, convolution: Node) -> None:
    """conv(images, weight, stride=its size)  ->  linear(a row for each patch, weight)"""
    named, axes = arguments(convolution), AXES.get(convolution.target, 0)
    images, weight, dtype = named["input"], named["weight"], value(convolution).dtype
    expect(axes > 0 and value(images).dim() == 2 + axes and is_slow_in_cudnn(convolution))
    (outputs, channels, *patch), extent = value(weight).shape, value(images).shape[2:]
    expect(all(isinstance(size, int) for size in (outputs, channels, *patch, *extent)))
    expect(list(named["stride"]) == patch and all(size % side == 0 for size, side in zip(extent, patch, strict=True)))
    expect(set(named["padding"]) == {0} and set(named["dilation"]) == {1} and named["groups"] == 1)
    pixels = math.prod(patch)
    expect(pixels >= LARGE_PATCH or (pixels > 1 and channels <= FEW_CHANNELS))

    edit.start(convolution)
    emit, split = edit.emit, [part for size, side in zip(extent, patch, strict=True) for part in (size // side, side)]
    cut = emit(aten.reshape.default, edit.cast(images, dtype), [edit.size(images, 0), channels, *split])
    grid, within = range(2, 2 + 2 * axes, 2), range(3, 2 + 2 * axes, 2)
    rows = emit(aten.flatten.using_ints, emit(aten.permute.default, cut, [0, *grid, 1, *within]), 1 + axes)
    matrix = emit(aten.flatten.using_ints, edit.cast(weight, dtype), 1)
    if missing := -channels * pixels % native.VECTOR_ELEMENTS:  # unaligned rows would halve the speed
        rows, matrix = (emit(aten.constant_pad_nd.default, each, [0, missing]) for each in (rows, matrix))
    y = emit(aten.linear.default, rows, matrix, edit.cast(named["bias"], dtype))
    edit.replace({convolution: emit(aten.permute.default, y, [0, 1 + axes, *range(1, 1 + axes)])})
