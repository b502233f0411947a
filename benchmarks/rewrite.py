"""How long the rewrite itself takes, at two depths. It should grow in step with the graph."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch.fx import GraphModule

from fusedops import patterns
from fusedops.options import Options
from fusedops.report import table

DEPTHS = (12, 120)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


@torch.no_grad()
def _seconds(architecture: str, layers: int, options: Options) -> float:
    taken = []

    def backend(module: GraphModule, _inputs: object) -> Callable[..., Any]:
        start = time.perf_counter()
        report = patterns.rewrite(module, options, keep=False)
        taken.append(time.perf_counter() - start)
        assert report.fused["attention"] == layers, report
        return module.forward

    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(architecture, num_hidden_layers=layers, **SIZES)).eval()
    ids = torch.ones(2, 16, dtype=torch.long)
    torch.compiler.reset()
    torch.compile(model, backend=backend)(ids, attention_mask=ids)
    return sum(taken)


def describe() -> str:
    rows: list[tuple[object, ...]] = [("rewrite (s)", *(f"{layers} layers" for layers in DEPTHS), "ratio")]
    _seconds("bert", 1, Options())  # pays for the imports
    for architecture, skip_padding in (("bert", False), ("llama", False), ("llama", True)):
        short, long = (_seconds(architecture, layers, Options(skip_padding=skip_padding)) for layers in DEPTHS)
        rows.append(
            (architecture + ", skip_padding" * skip_padding, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}")
        )
    return table(rows)
