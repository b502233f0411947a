"""The whole-model workloads: public model shapes, random weights and seeded inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import transformers as hf
from torch import Tensor

PROMPT, NEW_TOKENS = 512, 64
REQUESTS, FEWEST_TEXTS, SHORTEST_TEXT = 48, 2, 17  # of a stream
USUAL = ("inductor", "fusedops")
SKIPPING = (*USUAL, "fusedops-skip-padding")
GRAPHED = ("reduce-overhead", "fusedops-reduce-overhead")
DECODER = (*USUAL, "flex")
FROZEN = ("freezing", "fusedops-freezing")


def llama_1b() -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return hf.AutoConfig.for_model("llama", **sizes, **heads, tie_word_embeddings=True, max_position_embeddings=8192)


def llama_8b() -> Any:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return hf.AutoConfig.for_model("llama", **sizes, **heads, max_position_embeddings=32768)


def qwen3_06b() -> Any:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "vocab_size": 151936}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    return hf.AutoConfig.for_model("qwen3", **sizes, **heads, tie_word_embeddings=True)


def qwen3_moe() -> Any:
    """Four layers of Qwen3-30B-A3B."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    return hf.AutoConfig.for_model(
        "qwen3_moe", **sizes, **heads, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True
    )


def gpt_oss() -> Any:
    return hf.AutoConfig.for_model("gpt_oss", num_hidden_layers=2, num_local_experts=32, vocab_size=20000)


def deepseek() -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 10944, "num_hidden_layers": 3, "vocab_size": 20000}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
    experts = {"moe_intermediate_size": 1408, "n_routed_experts": 64, "num_experts_per_tok": 6}
    return hf.AutoConfig.for_model(
        "deepseek_v3", **sizes, **heads, **experts, first_k_dense_replace=1, n_group=1, topk_group=1
    )


def qwen3_5() -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 4, "vocab_size": 20000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    return hf.AutoConfig.for_model("qwen3_5_text", **sizes, **heads)


def smollm_135m() -> Any:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    return hf.AutoConfig.for_model("llama", **sizes, num_attention_heads=9, num_key_value_heads=3)


def minilm() -> Any:
    return hf.AutoConfig.for_model("bert", hidden_size=384, intermediate_size=1536, num_hidden_layers=6)


def named(architecture: str, **sizes: Any) -> Callable[[], Any]:
    return partial(hf.AutoConfig.for_model, architecture, **sizes)


def pythia_1b() -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 8}
    return hf.AutoConfig.for_model("gpt_neox", **sizes)


def whisper_small() -> Any:
    side = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in side.items()}
    return hf.AutoConfig.for_model("whisper", d_model=768, **sizes)


@dataclass(frozen=True)
class Diffusion:
    """A transformer of diffusers', in place of a configuration."""

    name: str
    sizes: dict[str, int]
    shapes: dict[str, tuple[int, ...]]  # of its inputs

    def model(self, dtype: torch.dtype) -> Any:
        import diffusers  # only these rows need it

        return torch.nn.Module.to(getattr(diffusers, self.name)(**self.sizes), dtype)

    def inputs(self, generator: torch.Generator, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        def draw(name: str, shape: tuple[int, ...]) -> Tensor:
            if name.endswith("_ids"):
                return torch.randint(64, shape, generator=generator).to(device, torch.float32)
            return (torch.rand if name == "timestep" else torch.randn)(shape, generator=generator).to(device, dtype)

        return {name: draw(name, shape) for name, shape in self.shapes.items()}


def flux() -> Diffusion:
    """Three of its double blocks and six of its single ones, for one image of 1,024 pixels a side."""
    tokens = {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 512, 4096)}
    rest = {"img_ids": (4096, 3), "txt_ids": (512, 3), "pooled_projections": (1, 768), "timestep": (1,)}
    return Diffusion("FluxTransformer2DModel", {"num_layers": 3, "num_single_layers": 6}, tokens | rest)


def wan() -> Diffusion:
    """Four layers of Wan 2.1 1.3B, for 81 frames of 480p."""
    shapes = {"hidden_states": (1, 16, 21, 60, 104), "encoder_hidden_states": (1, 512, 4096), "timestep": (1,)}
    return Diffusion("WanTransformer3DModel", {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 4}, shapes)


def ragged_lengths(batch: int, length: int, generator: torch.Generator) -> Tensor:
    """Log-normal with a median of 0.3 x length. The first is full."""
    lengths = (0.3 * length * torch.exp(0.6 * torch.randn(batch, generator=generator))).clamp(4, length).long()
    lengths[0] = length
    return lengths


@dataclass(frozen=True)
class Workload:
    config: Callable[[], Any]
    batch: int
    length: int = 0  # none for images; for speech, of the decoder's text
    ragged: bool = False
    job: Literal["encode", "stream", "decode", "train"] = "encode"
    head: Any = hf.AutoModel
    dtype: torch.dtype = torch.bfloat16  # of the weights; training in fp32 runs under bf16 autocast
    cache_length: int | None = None  # of a static cache, if it is not to fit the request
    samples: bool = False  # with top-k and top-p, in place of a greedy search
    documents: bool = False  # each row holds several, which `position_ids` tell apart
    lora: bool = False  # fp32 adapters of rank 16 on every linear, unmerged; they train under bf16 autocast
    checkpointed: bool = False
    quantised: Literal["", "fp8", "int8"] = ""  # by torchao: FP8 on both sides by row, or int8 weights
    settings: tuple[str, ...] = USUAL  # with the fastest stock one among them

    def model(self, device: torch.device, attention: str | None = None) -> Any:
        config = self.config()
        if hasattr(config, "use_cache"):
            config.use_cache = self.job == "decode"
        torch.manual_seed(0)
        with device:
            if isinstance(config, Diffusion):
                model = config.model(self.dtype)
            else:
                model = self.head.from_config(config, dtype=self.dtype, attn_implementation=attention)
        if self.lora:
            import peft  # only these rows need it

            model = peft.get_peft_model(
                model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
            )
        if self.quantised and device.type != "meta":  # torchao checks the card, and a meta model only shows its layers
            from torchao import quantization as ao  # likewise

            fp8 = partial(ao.Float8DynamicActivationFloat8WeightConfig, granularity=ao.PerRow())
            scheme = fp8 if self.quantised == "fp8" else ao.Int8WeightOnlyConfig
            ao.quantize_(model, scheme())
        if self.checkpointed:
            model.gradient_checkpointing_enable()
        return model.train(self.job == "train")

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        generator, config = torch.Generator().manual_seed(0), self.config()
        if isinstance(config, Diffusion):
            return config.inputs(generator, device, self.dtype)
        if not self.length:
            return {"pixel_values": torch.randn(self.batch, 3, 224, 224, generator=generator).to(device, self.dtype)}
        ids = torch.randint(1000, 20000, (self.batch, self.length), generator=generator)
        mask = torch.ones_like(ids)
        if hasattr(config, "num_mel_bins"):
            sound = torch.randn(self.batch, config.num_mel_bins, 3000, generator=generator)
            return {"input_features": sound.to(device, self.dtype), "decoder_input_ids": ids.to(device)}
        if self.ragged:
            mask = (torch.arange(self.length) < ragged_lengths(self.batch, self.length, generator)[:, None]).long()
        labels = {"labels": ids.masked_fill(mask == 0, -100)} if self.job == "train" else {}
        answers = {"decoder_input_ids": ids[:, : self.length // 4].clone()} if config.is_encoder_decoder else {}
        layout = {"position_ids": self._positions(generator)} if self.documents else {"attention_mask": mask}
        tensors = {"input_ids": ids} | layout | labels | answers
        return {name: x.to(device) for name, x in tensors.items()}

    def requests(self, device: torch.device) -> list[dict[str, Tensor]]:
        """A stream's batches, as a server meets them: each of its own size, up to the workload's."""
        generator = torch.Generator().manual_seed(0)
        limits = (FEWEST_TEXTS, self.batch), (SHORTEST_TEXT, self.length)
        sizes = [torch.randint(low, high + 1, (REQUESTS,), generator=generator).tolist() for low, high in limits]
        return [replace(self, batch=batch, length=length).inputs(device) for batch, length in zip(*sizes, strict=True)]

    def _positions(self, generator: torch.Generator) -> Tensor:
        """The documents have ragged lengths of up to half a row."""
        rows = (ragged_lengths(self.length, self.length // 2, generator)[1:] for _ in range(self.batch))
        return torch.stack([torch.cat(list(map(torch.arange, row.tolist())))[: self.length] for row in rows])


def decoding(
    config: Callable[[], Any], batch: int, cache_length: int | None = None, more: tuple[str, ...] = ()
) -> Workload:
    head, settings = hf.AutoModelForCausalLM, (*GRAPHED, "flex-reduce-overhead", "fusedops-optimize", *more)
    return Workload(config, batch, PROMPT, job="decode", head=head, cache_length=cache_length, settings=settings)


def decoding_on_cpu(config: Callable[[], Any], batch: int) -> Workload:
    settings = (*DECODER, *FROZEN, "fusedops-optimize")
    return replace(decoding(config, batch), length=128, dtype=torch.float32, settings=settings)


def lora(config: Callable[[], Any], batch: int, length: int, checkpointed: bool = False) -> Workload:
    settings = ("inductor", "flex", "liger", "fusedops-optimize", "fusedops-optimize-skip-padding")
    trained = Workload(config, batch, length, True, "train", hf.AutoModelForCausalLM, settings=settings)
    return replace(trained, lora=True, checkpointed=checkpointed)


def on_cpu(
    config: Callable[[], Any], batch: int, length: int, settings: tuple[str, ...], ragged: bool = False
) -> Workload:
    return Workload(config, batch, length, ragged, dtype=torch.float32, settings=(*settings, *FROZEN))


GPU = {
    "bert-1x128": Workload(hf.BertConfig, 1, 128, settings=(*USUAL, *GRAPHED)),
    "stream-bert": Workload(hf.BertConfig, 16, 160, True, "stream", settings=(*SKIPPING, "reduce-overhead")),
    "bert-32x512": Workload(hf.BertConfig, 32, 512, settings=(*SKIPPING, "max-autotune")),
    "bert-512x64-ragged": Workload(hf.BertConfig, 512, 64, ragged=True, settings=SKIPPING),
    "bert-64x512-ragged": Workload(hf.BertConfig, 64, 512, ragged=True, settings=SKIPPING),
    "modernbert-16x2048-ragged": Workload(hf.ModernBertConfig, 16, 2048, ragged=True, settings=SKIPPING),
    "vit-128": Workload(hf.ViTConfig, 128),
    "dinov2large-48": Workload(named("dinov2", hidden_size=1024, num_hidden_layers=12, num_attention_heads=16), 48),
    "flux-1024px": Workload(flux, 1),
    "flux-fp8-1024px": Workload(flux, 1, quantised="fp8"),
    "wan-480p": Workload(wan, 1),
    "gpt2-16x1024": Workload(hf.GPT2Config, 16, 1024, settings=(*DECODER, "max-autotune")),
    "llama1b-1x300": Workload(llama_1b, 1, 300, settings=(*USUAL, *GRAPHED, "flex-reduce-overhead")),
    "llama1b-4x2048": Workload(llama_1b, 4, 2048, settings=DECODER),
    "qwen3-16x1024-ragged": Workload(qwen3_06b, 16, 1024, ragged=True, settings=(*SKIPPING, "flex", "reduce-overhead")),
    "bert-fp32-16x256-ragged": Workload(hf.BertConfig, 16, 256, ragged=True, dtype=torch.float32, settings=SKIPPING),
    "llama1b-fp8-4x2048": Workload(llama_1b, 4, 2048, quantised="fp8", settings=DECODER),
    "qwen3moe-4x2048": Workload(qwen3_moe, 4, 2048, settings=DECODER),
    "gptoss-2x2048": Workload(gpt_oss, 2, 2048, settings=DECODER),
    "deepseek-2x2048": Workload(deepseek, 2, 2048, settings=DECODER),
    "qwen3.5-2x2048": Workload(qwen3_5, 2, 2048, settings=DECODER),  # it needs flash-linear-attention
    "decode-qwen3moe-b1": decoding(qwen3_moe, 1, more=("max-autotune",)),
    "decode-qwen3moe-b16": decoding(qwen3_moe, 16, more=("max-autotune",)),
    "decode-llama1b-b1": decoding(llama_1b, 1),
    "decode-llama1b-b16": decoding(llama_1b, 16),
    "decode-llama1b-b64": decoding(llama_1b, 64),
    "decode-qwen3-b1": decoding(qwen3_06b, 1),
    "decode-llama8b-b1": decoding(llama_8b, 1),
    "decode-llama8b-int8-b1": replace(decoding(llama_8b, 1, more=("max-autotune",)), quantised="int8"),
    "decode-lora-llama1b-b1": replace(decoding(llama_1b, 1), lora=True),
    "decode-llama1b-b1-sampling": replace(decoding(llama_1b, 1), samples=True),
    "decode-whisper-b1": replace(decoding(whisper_small, 1), length=4, head=hf.AutoModelForSpeechSeq2Seq),
    "decode-llama1b-b1-cache4096": decoding(llama_1b, 1, 4096),
    "decode-llama1b-b16-cache4096": decoding(llama_1b, 16, 4096),
    "decode-llama1b-b1-cache32768": decoding(llama_1b, 1, 32768),
    "train-bert-32x512-ragged": Workload(
        hf.BertConfig, 32, 512, True, "train", hf.AutoModelForMaskedLM, torch.float32, settings=SKIPPING
    ),
    "train-llama1b-4x2048": Workload(
        llama_1b,
        4,
        2048,
        job="train",
        head=hf.AutoModelForCausalLM,
        settings=(*DECODER, "liger", "fusedops-loss-only", "fusedops-optimize"),
    ),
    "train-llama1b-4x2048-documents": Workload(
        llama_1b, 4, 2048, job="train", head=hf.AutoModelForCausalLM, documents=True, settings=DECODER
    ),
    "train-lora-llama1b-8x1024-ragged": lora(llama_1b, 8, 1024),
    "train-lora-llama1b-8x1024-ragged-checkpointed": lora(llama_1b, 8, 1024, checkpointed=True),
}
# The other families, each at a usual width. Those of several billion parameters are cut to 8 layers.
FAMILIES = {
    "roberta-32x512": Workload(named("roberta", max_position_embeddings=514), 32, 512),
    "xlm-roberta-32x512": Workload(named("xlm-roberta", max_position_embeddings=514, vocab_size=250002), 32, 512),
    "distilbert-32x512": Workload(hf.DistilBertConfig, 32, 512),
    "mpnet-32x512": Workload(named("mpnet", max_position_embeddings=514), 32, 512),
    "mistral7b-4x2048": Workload(named("mistral", num_hidden_layers=8), 4, 2048, settings=DECODER),
    "gemma2b-4x2048": Workload(named("gemma2", num_hidden_layers=8), 4, 2048, settings=DECODER),
    "phi3-4x2048": Workload(named("phi3", num_hidden_layers=8), 4, 2048, settings=DECODER),
    "pythia1b-4x2048": Workload(pythia_1b, 4, 2048, settings=DECODER),
    "gptj6b-4x1024": Workload(named("gptj", n_layer=8), 4, 1024, settings=DECODER),
    "t5-32x512": Workload(named("t5", d_model=768, d_ff=3072, num_layers=12, num_heads=12), 32, 512, settings=DECODER),
    "whisper-16": Workload(whisper_small, 16, 128, settings=DECODER),
}
CPU = {
    # So narrow that its time is the host's
    "bert-narrow-2x4": on_cpu(
        named("bert", hidden_size=16, intermediate_size=16, num_attention_heads=1), 2, 4, SKIPPING
    ),
    "stream-minilm": replace(on_cpu(minilm, 4, 40, SKIPPING, ragged=True), job="stream"),
    "minilm-1x32": on_cpu(minilm, 1, 32, USUAL),
    "minilm-8x256": on_cpu(minilm, 8, 256, USUAL),
    "minilm-32x256-ragged": on_cpu(minilm, 32, 256, SKIPPING, ragged=True),
    "gpt2-1x512": on_cpu(hf.GPT2Config, 1, 512, DECODER),
    "smollm135m-1x512": on_cpu(smollm_135m, 1, 512, DECODER),
    "minilm-bf16-8x256": replace(on_cpu(minilm, 8, 256, USUAL), dtype=torch.bfloat16),
    "smollm135m-bf16-1x512": replace(on_cpu(smollm_135m, 1, 512, DECODER), dtype=torch.bfloat16),
    "decode-smollm135m-b1": decoding_on_cpu(smollm_135m, 1),
    "decode-smollm135m-b16": decoding_on_cpu(smollm_135m, 16),
    "decode-smollm135m-b1-sampling": replace(decoding_on_cpu(smollm_135m, 1), samples=True),
    "decode-whisper-tiny-b1": replace(
        decoding_on_cpu(hf.WhisperConfig, 1), length=4, head=hf.AutoModelForSpeechSeq2Seq
    ),
}
ALL = GPU | FAMILIES | CPU
