"""One small random model of each of timm's families that attend, mix tokens or use LayerNorm, and images."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import timm
import torch
from torch import nn

from sweep import tiny
from sweep.inputs import Inputs
from sweep.trial import Candidate

BLOCKS = 2
NAMES = [
    "beit_base_patch16_224",
    "botnet26t_256",
    "caformer_s18",
    "cait_xxs24_224",
    "coat_lite_tiny",
    "coatnet_nano_rw_224",
    "convit_tiny",
    "convnext_atto",
    "convnextv2_atto",
    "crossvit_9_240",
    "davit_tiny",
    "deit3_small_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "edgenext_xx_small",
    "efficientformer_l1",
    "efficientformerv2_s0",
    "efficientvit_b0",
    "efficientvit_m0",
    "eva02_tiny_patch14_224",
    "fastvit_sa12",
    "focalnet_tiny_srf",
    "gcvit_xxtiny",
    "gmlp_ti16_224",
    "hiera_tiny_224",
    "hieradet_small",
    "levit_128s",
    "mambaout_femto",
    "maxvit_pico_rw_256",
    "mixer_s32_224",
    "mobilenetv4_hybrid_medium",
    "mobilevit_xxs",
    "mvitv2_tiny",
    "naflexvit_base_patch16_map",
    "nest_tiny",
    "nextvit_small",
    "pit_ti_224",
    "pvt_v2_b0",
    "samvit_base_patch16_224",
    "shvit_s1",
    "swin_tiny_patch4_window7_224",
    "swinv2_cr_tiny_224",
    "swinv2_tiny_window8_256",
    "tiny_vit_5m_224",
    "tnt_s_patch16_224",
    "twins_svt_small",
    "visformer_tiny",
    "vit_base_patch32_clip_224",
    "vit_base_patch32_siglip_256",
    "vit_pe_core_tiny_patch16_384",
    "vit_relpos_small_patch16_224",
    "vit_small_patch16_dinov3",
    "vit_small_patch16_rope_mixed_224",
    "vit_tiny_patch16_224",
    "vit_tiny_r_s16_p8_224",
    "vitamin_small_224",
    "volo_d1_224",
    "xcit_nano_12_p16_224",
]


def _shallow(name: str) -> nn.Module:
    """Keeps the first blocks of each run of one kind."""
    model: nn.Module = timm.create_model(name, num_classes=10)
    for blocks in list(model.modules()):
        if isinstance(blocks, nn.Sequential | nn.ModuleList):
            shapes = [[each.shape for each in block.parameters()] for block in blocks]
            for index in reversed(range(BLOCKS, len(blocks))):
                if len(shapes[index]) > 4 and shapes[index] == shapes[index - 1]:
                    del blocks[index]
    return model


def _guesses(model: Any) -> Iterator[Inputs]:
    """With a batch of 1, torch's CPU BatchNorm can make eager's own gradient wrong."""
    yield {"x": torch.randn(2, *model.default_cfg["input_size"])}


def candidates(name: str) -> Iterator[Candidate]:
    yield partial(tiny.randomised, partial(_shallow, name)), _guesses
