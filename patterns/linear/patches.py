"""A convolution over patches that do not overlap, as vision transformers start with. It is one matrix product."""

import torch
from torch.fx import Node

from fusedops.ops.library import native
from fusedops.patterns.graph.edit import Edit
from fusedops.patterns.graph.nodes import arguments, aten, value
from fusedops.refusal import expect

MIN_PATCH = 64  # pixels. cuDNN's kernels suit small windows over many channels, and are slow on the reverse.


def is_slow_in_cudnn(convolution: Node) -> bool:
    return value(convolution).is_cuda and value(convolution).dtype != torch.float32


def patches_as_rows(edit: Edit, convolution: Node) -> None:
    """conv2d(images, weight, stride=its size)  ->  linear(a row for each patch, weight)"""
    named = arguments(convolution)
    images, weight, dtype = named["input"], named["weight"], value(convolution).dtype
    expect(convolution.target is aten.conv2d.default and value(images).dim() == 4 and is_slow_in_cudnn(convolution))
    outputs, channels, tall, wide = value(weight).shape
    height, width = value(images).shape[2:]
    expect(all(isinstance(size, int) for size in (outputs, channels, tall, wide, height, width)))
    expect(list(named["stride"]) == [tall, wide] and height % tall == width % wide == 0 and tall * wide >= MIN_PATCH)
    expect(set(named["padding"]) == {0} and set(named["dilation"]) == {1} and named["groups"] == 1)

    edit.start(convolution)
    emit, samples, grid = edit.emit, edit.size(images, 0), [height // tall, width // wide]
    cut = emit(aten.reshape.default, edit.cast(images, dtype), [samples, channels, grid[0], tall, grid[1], wide])
    rows = emit(aten.flatten.using_ints, emit(aten.permute.default, cut, [0, 2, 4, 1, 3, 5]), 3)
    matrix = emit(aten.flatten.using_ints, edit.cast(weight, dtype), 1)
    if missing := -channels * tall * wide % native.VECTOR_ELEMENTS:  # unaligned rows would halve the speed
        rows, matrix = (emit(aten.constant_pad_nd.default, each, [0, missing]) for each in (rows, matrix))
    y = emit(aten.linear.default, rows, matrix, edit.cast(named["bias"], dtype))
    edit.replace({convolution: emit(aten.permute.default, y, [0, 3, 1, 2])})
