"""What an architecture of transformers needs beyond the rules that go by names. The keys are model types."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

BATCH = 2
HYBRID = ["linear_attention", "full_attention"]
FORECASTERS = ("autoformer", "informer", "time_series_transformer")
SMALL_TIMM = {"architecture": "test_vit", "model_args": {"embed_dim": 64, "depth": 2}}

_SETTINGS: dict[str, dict[str, Any]] = {
    "apertus1p5_vision_tokenizer": {"base_channels": 32, "num_res_blocks": 1},
    "aria": {"projector_patch_to_query_dict": {49: 8}},
    " ".join(FORECASTERS): {"prediction_length": 8, "context_length": 16, "num_time_features": 1},
    "bailing_hybrid": {"num_expert_group": 1},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 1, "word_boundary_layer": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}}
    },
    "d_fine deimv2 pp_doclayout_v3 pp_doclayout_v4 rt_detr rt_detr_v2": {"decoder_in_channels": [64] * 3},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 1},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"n_input_layers": 0, "n_recurrent_layers": 2, "n_output_layers": 0},
    "dots3_note_audio_encoder": {"adapter_input_size": 64},
    "efficientnet": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2, "<|visual token 000000|>": 3}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 64, "num_res_blocks": 1},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 16}},
    "funnel": {"architectures": ["FunnelModel"], "block_sizes": [1, 1]},
    "gemma3 t5gemma2_encoder": {"mm_tokens_per_image": 49},
    "gemma3n_vision": {"architecture": "mobilenetv5_300m_enc", "model_args": {"channel_multiplier": 0.125}},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7", "spatial_target_layers": [1] * 4},
    "granitemoehybrid": {"layer_types": HYBRID},
    "idefics3 modernvbert smolvlm": {"scale_factor": 1, "pixel_shuffle_factor": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "layoutlmv3": {"input_size": 64, "coordinate_size": 10, "shape_size": 12},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "llama4_vision_model": {
        "intermediate_size": 256,
        "vision_output_dim": 64,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
    },
    "llava_next llava_next_video llava_onevision": {"image_grid_pinpoints": [[224, 224]]},
    "luke": {"entity_vocab_size": 100},
    "mimi mimi_decoder pocket_tts_audio_tokenizer_decoder": {"upsample_groups": 64},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "num_global_layers": 1, "vision_output_dim": 128},
    "molmo2_adapter molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_spark_audio": {"num_hidden_layers": 4},
    "neucodec xcodec2": {"quantization_dim": 128},
    "perceiver": {"d_latents": 64, "num_self_attends_per_block": 2},
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {"vision_start_token_id": 23},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "sam2_hiera_det_model": {"hidden_size": 96, "blocks_per_stage": [1, 1, 2, 1], "global_attention_blocks": [3]},
    "step3p5": {"sliding_window": 8},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "timm_backbone": {"backbone": "resnet10t"},
    "timm_wrapper": SMALL_TIMM,
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "vjepa2": {"frames_per_clip": 2, "pred_num_hidden_layers": 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
}
SETTINGS = {name: settings for names, settings in _SETTINGS.items() for name in names.split()}

_rows = partial(torch.randn, BATCH)


def _integers(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(limit, (BATCH, *shape))


def _history(_config: Any) -> dict[str, Any]:
    past = {"past_values": _rows(23), "past_time_features": _rows(23, 1), "past_observed_mask": torch.ones(BATCH, 23)}
    return past | {"future_values": _rows(8), "future_time_features": _rows(8, 1)}


_INPUTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    " ".join(FORECASTERS): _history,
    "blip_2_qformer": lambda c: {"encoder_hidden_states": _rows(12, c.encoder_hidden_size)},
    "blt": lambda _: {"use_cache": False},
    "decision_transformer": lambda c: {
        "states": _rows(8, c.state_dim),
        "actions": _rows(8, c.act_dim),
        "returns_to_go": _rows(8, 1),
        "timesteps": _integers(8, 8),
        "attention_mask": torch.ones(BATCH, 8),
    },
    "deepseek_vl_hybrid": lambda c: {"high_res_pixel_values": _rows(3, *[c.high_res_vision_config.image_size] * 2)},
    "fun_asr_nano_encoder": lambda _: {"input_features": _rows(16, 560), "input_features_mask": _integers(1, 16) + 1},
    "gemma3n_audio": lambda c: {"audio_mel": _rows(64, c.input_feat_size), "audio_mel_mask": _integers(1, 64).bool()},
    "idefics": lambda c: {
        "pixel_values": _rows(1, 3, *[c.vision_config.image_size] * 2),
        "image_attention_mask": _integers(1, 24, 1) + 1,
    },
    "kosmos-2": lambda c: {
        "input_ids": _integers(20, c.latent_query_num + 8),
        "image_embeds_position_mask": (torch.arange(c.latent_query_num + 8) >= 8).expand(BATCH, -1),
        "attention_mask": None,
    },
    "layoutlmv3": lambda _: {"bbox": _integers(100, 24, 4).sort().values},
    "liquid_codec liquid_codec_encoder": lambda _: {"input_features": _rows(1923, 48)},
    "lxmert": lambda c: {"visual_feats": _rows(6, c.visual_feat_dim), "visual_pos": _rows(6, c.visual_pos_dim)},
    "mimi_decoder pocket_tts_audio_tokenizer_decoder": lambda c: {"latents": _rows(c.hidden_size, 4)},
    "mllama": lambda c: {
        "pixel_values": _rows(1, 4, 3, *[c.vision_config.image_size] * 2),
        "aspect_ratio_ids": _integers(1, 1) + 1,
        "aspect_ratio_mask": _integers(1, 1, 4) + 1,
    },
    "muse_glimmer_assistant": lambda c: {
        "noise_embeds": _rows(8, c.hidden_size),
        "context_hidden_states": _rows(12, c.hidden_size * len(c.target_layer_ids)),
        "attention_mask": torch.ones(BATCH, 20),
    },
    "muse_spark_audio": lambda _: {"input_values": _rows(3840)},
    "neucodec xcodec2": lambda _: {
        "input_values": _rows(1, 3200),
        "input_features": _rows(10, 160),
        "input_features_mask": None,
    },
    "oneformer": lambda c: {"task_inputs": _integers(20, c.task_seq_len)},
    "seggpt": lambda c: dict.fromkeys(
        ["pixel_values", "prompt_pixel_values", "prompt_masks"], _rows(3, c.image_size[0] // 2, c.image_size[1])
    ),
    "timesfm": lambda _: {"past_values": _rows(256), "past_values_padding": _integers(1, 256), "freq": _integers(2, 1)},
    "udop": lambda _: {"bbox": torch.rand(BATCH, 24, 4)},
    "vibevoice_acoustic_tokenizer_decoder": lambda c: {"hidden_states": _rows(c.hidden_size, 2)},
    "vibevoice_acoustic_tokenizer_encoder": lambda _: {"hidden_states": _rows(1, 6400)},
}
INPUTS = {name: make for names, make in _INPUTS.items() for name in names.split()}
