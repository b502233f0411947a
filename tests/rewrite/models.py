"""Small Hugging Face models with random weights, and batches for them."""

import copy

import torch
import transformers as hf

from sweep.errors import tensors_in
from tests.accuracy import assert_accurate

LAYERS = 2
TOKENS = {"vocab_size": 100, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
SIZES = {"hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4} | TOKENS
WIDE = SIZES | {"intermediate_size": 128}
GROUPED = WIDE | {"num_key_value_heads": 2, "head_dim": 16}
WHISPER_SIDE = {"layers": LAYERS, "attention_heads": 4, "ffn_dim": 128}

# Each family's settings, its attentions, norms, rotaries and activations a layer, and its norms outside the layers.
FAMILIES = {
    "bert": (WIDE, (1, 2, 0, 1), 1),
    "roberta": (WIDE, (1, 2, 0, 1), 1),
    "xlm-roberta": (WIDE, (1, 2, 0, 1), 1),
    "distilbert": (SIZES | {"hidden_dim": 128}, (1, 2, 0, 1), 1),
    "mpnet": (WIDE, (1, 2, 0, 1), 1),
    "modernbert": (WIDE | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}, (1, 2, 1, 1), 1),
    "vit": (WIDE | {"image_size": 48, "patch_size": 8}, (1, 2, 0, 1), 1),
    "gpt2": (SIZES, (1, 2, 0, 1), 1),
    "llama": (GROUPED, (1, 2, 1, 1), 1),
    "qwen3": (GROUPED, (1, 4, 1, 1), 1),
    "mistral": (GROUPED | {"sliding_window": 12}, (1, 2, 1, 1), 1),
    "gemma2": (GROUPED | {"sliding_window": 12, "attn_logit_softcapping": 2.0}, (1, 4, 1, 1), 1),
    "phi3": (GROUPED | {"partial_rotary_factor": 0.5}, (1, 2, 1, 1), 1),
    "gpt_neox": (WIDE, (1, 2, 1, 1), 1),
    "gptj": (SIZES | {"rotary_dim": 8}, (1, 1, 1, 1), 1),
    "t5": ({"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": LAYERS, "num_heads": 4} | TOKENS, (3, 5, 0, 2), 2),
    "whisper": (
        {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in WHISPER_SIDE.items()}
        | {"d_model": 64, "num_mel_bins": 16, "max_source_positions": 20, "decoder_start_token_id": 0}
        | TOKENS,
        (3, 5, 0, 2),
        2,
    ),
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "kv_lora_rank": 32, "q_lora_rank": None}
GEMMA4 = {"global_head_dim": 320, "vocab_size_per_layer_input": 100, "hidden_size_per_layer_input": 8}
LINEAR_ATTENTION = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
LINEAR_ATTENTION |= {"layer_types": ["linear_attention", "full_attention"]}
# Families whose counts the tests do not pin down.
NEWER = {
    "gpt_oss": GROUPED | {"sliding_window": 12, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": WIDE
    | LATENT
    | EXPERTS
    | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2, "topk_group": 1},
    "gemma4_text": GROUPED | GEMMA4 | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": GROUPED | LINEAR_ATTENTION,
    "qwen3_next": GROUPED | LINEAR_ATTENTION | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
}
COMMON = ["bert", "gpt2", "llama"]
EAGER_ONLY = ["mpnet", "gptj", *([] if hf.Gemma2Model._supports_sdpa else ["gemma2"])]
CACHING = ["gpt2", "llama", "qwen3", "mistral", "gemma2", "phi3", "gpt_neox", "gptj", "t5", "whisper"]


def counts(name, layers=LAYERS):
    _, (attention, norm, rotary, linear), outer_norms = FAMILIES[name]
    a_layer = {"attention": attention, "norm": norm, "rotary": rotary, "linear": linear}
    return {family: count * layers + outer_norms * (family == "norm") for family, count in a_layer.items()}


def build(name, device, dtype=torch.float32, auto=hf.AutoModel, sizes=(), **options):
    settings = NEWER.get(name) or FAMILIES[name][0]
    if name in NEWER and dtype != torch.float32:  # rounding would flip a close choice of experts, so all are chosen
        count = next((settings[key] for key in settings if key.endswith("_experts")), 0)
        settings = settings | {"num_experts_per_tok": count, "topk_group": 2}
    model = auto.from_config(hf.AutoConfig.for_model(name, **settings | dict(sizes)), **options).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # fresh gains are ones and fresh biases zeros, which hide mistakes
            parameter.normal_(std=0.5 if parameter.dim() == 1 else 0.12)
    return model.to(device, dtype)


def batch(device, rows=4, length=37, padded=True):
    mask = torch.ones(rows, length, dtype=torch.long)
    if padded:
        mask[0, length // 2 :] = mask[1:2, : length // 3] = mask[2:, 1::5] = 0
    ids = torch.randint(3, 100, (rows, length), device=device)
    return {"input_ids": ids, "attention_mask": mask.to(device)}


def inputs_for(model, **sizes):
    """`batch`, or whatever else the model reads."""
    text = batch(model.device, **sizes)
    shapes = {"pixel_values": (4, 3, 48, 48), "input_features": (4, 16, 40)}
    name = model.main_input_name
    inputs = {name: torch.randn(shapes[name]).to(model.device, model.dtype)} if name in shapes else text
    return inputs | ({"decoder_input_ids": text["input_ids"][:, :9]} if model.config.is_encoder_decoder else {})


def assert_matches_eager(actual, model, inputs, peer=None):
    """Every position is compared, padding too, and the K/V cache if there is one. `peer` sets the allowed error."""

    def tensors(output):
        return [x for x in tensors_in(output) if x.is_floating_point()]

    twin = exact_twin(model)
    wide = {name: x.to(twin.dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
    with torch.autocast(model.device.type, enabled=False):
        exact = twin(**wide)
    assert_accurate(tensors(actual), tensors((model if peer is None else peer)(**inputs)), tensors(exact))


def exact_twin(model):
    """fp32 is exact enough beside 16 bits. Beside fp32 it takes fp64."""
    narrow = model.dtype != torch.float32
    twin = copy.deepcopy(model).to(torch.float32 if narrow else torch.float64)
    if not narrow:  # torch has no grouped product in fp64
        twin.set_experts_implementation("eager")
    for module in twin.modules():
        if type(module).__name__ == "Gemma2Attention":
            module.register_forward_pre_hook(_keep_the_fill_finite, with_kwargs=True)
    return twin


def _keep_the_fill_finite(_, args, kwargs):
    """Its softmax is in fp32, where fp64's lowest number is -inf, and a row with no key would be NaN."""
    mask = kwargs["attention_mask"]
    is_additive = mask is not None and mask.is_floating_point()
    return args, kwargs | ({"attention_mask": mask.clamp(min=torch.finfo(torch.float32).min)} if is_additive else {})
