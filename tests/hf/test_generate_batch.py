"""transformers' continuous batching, which our kernels reach through its compile settings."""

import pytest
import torch
import transformers as hf

from tests.optimize.harness import generator
from tests.rewrite.models import LAYERS


@pytest.mark.skipif(not hf.__version__.startswith("5.17."), reason="later releases take no outside attention")
def test_its_attention_is_fused(device, reports):
    model, texts = generator("llama", device), [[5, 9, 30], list(range(3, 40)), [77] * 12]
    settings = hf.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    expected = [model.generate(torch.tensor([text], device=device), settings)[0, -5:].tolist() for text in texts]
    compile_config = hf.CompileConfig(backend="fusedops", mode="default", dynamic=True)
    batching = hf.ContinuousBatchingConfig(
        varlen_compile_config=compile_config, num_blocks=8, max_batch_tokens=64, use_cuda_graph=False
    )
    results = model.generate_batch(texts, settings, continuous_batching_config=batching, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected
    assert reports and all(report.fused["attention"] == LAYERS for report in reports)
