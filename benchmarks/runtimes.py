"""ONNX Runtime and OpenVINO as CPU peers, in fp32 on torch's thread count. `pip install ".[peers]"` brings them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _as_onnx(model: Any, inputs: dict[str, Tensor]) -> bytes:
    program: Any = torch.onnx.export(model, kwargs=inputs, dynamo=True, verbose=False)
    return program.model_proto.SerializeToString()


def onnxruntime_step(model: Any, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(_as_onnx(model, inputs), options)
    arrays = {name: x.numpy() for name, x in inputs.items()}
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def openvino_step(model: Any, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = core.compile_model(core.read_model(_as_onnx(model, inputs)), "CPU", settings)
    arrays = {name: x.numpy() for name, x in inputs.items()}
    return lambda: torch.from_numpy(compiled(arrays)[0])
