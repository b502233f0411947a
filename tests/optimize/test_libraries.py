"""Pipelines, sentence-transformers, diffusers and models with towers."""

import copy
import functools
import types

import peft
import pytest
import torch
import transformers as hf

import fusedops
from tests.rewrite.models import LAYERS, WIDE, batch
from tests.tensors import need_attention
from tests.training.harness import assert_trains_like_eager, labelled, step

TEXTS = ["What a fine film.", "A dull, overlong mess, from its first minute to its last.", "Fine.", "Go and see it."]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def attentions(reports):
    return [report.fused["attention"] for report in reports]


@pytest.mark.hub
@pytest.mark.slow
def test_a_pipeline(device, reports):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipeline = hf.pipeline("text-classification", name, device=device, batch_size=2)
    expected = pipeline(TEXTS)
    assert fusedops.optimize(pipeline, skip_padding=True) is pipeline
    assert pipeline(TEXTS) == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected]
    fusedops.restore(pipeline)(TEXTS[0])
    assert [report.packed for report in reports] == [6]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_sentence_transformers(device, kind, reports):
    """The pooling is in the graph, so it is proven to read no padding."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    if kind == "embedder":
        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
        method, inputs = model.encode, TEXTS
    else:
        model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device=device)
        method, inputs = model.predict, [(TEXTS[0], text) for text in TEXTS]
    expected = method(inputs)
    fusedops.optimize(model, skip_padding=True)
    for size in (2, 3, 4, 1):
        torch.testing.assert_close(method(inputs, batch_size=size), expected, **CLOSE)
    assert [report.packed for report in reports] == [6, 6]


@torch.no_grad()
def test_each_tower_is_a_part(device, reports):
    need_attention(device, torch.float32)
    config = hf.CLIPConfig(text_config=WIDE, vision_config=WIDE | {"image_size": 32, "patch_size": 8})
    eager = hf.CLIPModel(config).eval().to(device)
    model = fusedops.optimize(copy.deepcopy(eager))
    for rows in (3, 20):
        text, images = batch(device, rows, rows + 4), torch.randn(rows, 3, 32, 32, device=device)
        for call in (lambda it: it.get_text_features(**text), lambda it: it.get_image_features(images)):  # noqa: B023
            torch.testing.assert_close(call(model).pooler_output, call(eager).pooler_output, **CLOSE)
    assert attentions(reports) == [LAYERS, LAYERS]


@pytest.mark.slow
@torch.no_grad()
def test_a_diffusion_pipeline(device, reports):
    """Its denoiser attends to every token of the text, so the text encoder stays padded."""
    need_attention(device, torch.float32)
    import diffusers

    denoiser = diffusers.PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=LAYERS,
        cross_attention_dim=32,
        caption_channels=64,
        sample_size=8,
        out_channels=8,
    )
    text = hf.T5EncoderModel(hf.T5Config(d_model=64, d_kv=16, d_ff=128, num_layers=LAYERS, num_heads=4, vocab_size=100))
    pipeline = diffusers.PixArtAlphaPipeline(
        tokenizer=None,
        text_encoder=text.eval(),
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)).eval(),
        transformer=denoiser.eval(),
        scheduler=diffusers.DDIMScheduler(),
    ).to(device)
    pipeline.set_progress_bar_config(disable=True)

    def paint(rows):
        torch.manual_seed(1)
        embeddings = text(**batch(device, rows, 9)).last_hidden_state
        return pipeline(
            negative_prompt=None,
            prompt_embeds=embeddings,
            prompt_attention_mask=torch.ones(rows, 9, device=device),
            guidance_scale=1.0,
            num_inference_steps=3,
            use_resolution_binning=False,
            output_type="pt",
        ).images

    expected = [paint(2), paint(3)]
    fusedops.optimize(pipeline, skip_padding=True)
    torch.testing.assert_close([paint(2), paint(3)], expected, atol=1e-3, rtol=1e-3)
    again = [2 * LAYERS] * (torch.__version__ < "2.13")  # there the denoiser's `repeat_interleave` fixes the batch
    assert attentions(reports) == [LAYERS, 2 * LAYERS, 1, *again] and not any(report.packed for report in reports)


def with_a_head_of_its_own(model):
    """As TRL's trainers patch a model."""
    original = model.forward

    @functools.wraps(type(model).forward)
    def forward(self, *args, fused_lm_head=False, labels=None, **kwargs):
        if not fused_lm_head:
            return original(*args, labels=labels, **kwargs)
        assert not torch.compiler.is_compiling()
        hidden, shown = self.base_model(*args, **kwargs).last_hidden_state[:, :-1], labels[:, 1:] != -100
        return torch.nn.functional.cross_entropy(self.lm_head(hidden[shown]), labels[:, 1:][shown])

    model.forward = types.MethodType(forward, model)


@pytest.mark.parametrize(("adapted", "patched_first"), [(False, False), (True, False), (False, True)])
def test_a_trainers_own_head_stays_and_the_backbone_is_packed(device, reports, adapted, patched_first):
    need_attention(device, torch.float32)
    eager, inputs = labelled("llama", device, sizes={"num_hidden_layers": 1})
    if adapted:
        eager = peft.get_peft_model(eager, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model = copy.deepcopy(eager)
    if patched_first:
        with_a_head_of_its_own(model)
    fusedops.optimize(model, skip_padding=True)
    if not patched_first:
        with_a_head_of_its_own(model.get_base_model() if adapted else model)
    assert_trains_like_eager(step(model, model, inputs | {"fused_lm_head": True}), eager, inputs)
    assert [report.packed for report in reports] == [1]
