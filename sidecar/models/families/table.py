"""The function that describes each family, by the `model_type` of its config."""

from collections.abc import Callable
from typing import Any

from sidecar.models.architecture import Architecture
from sidecar.models.families import deepseek, gemma, lfm2, llama_like, mamba_hybrids, qwen

DECODER_FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "bamba": mamba_hybrids.bamba,
    "deepseek_v2": deepseek.deepseek,
    "deepseek_v3": deepseek.deepseek,
    "falcon_h1": mamba_hybrids.falcon_h1,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "glm4_moe": deepseek.glm4_moe,
    "glm4_moe_lite": deepseek.deepseek,
    "gpt_oss": llama_like.gpt_oss,
    "granitemoehybrid": mamba_hybrids.granite4,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama_like.llama,
    "ministral": llama_like.mistral,
    "mistral": llama_like.mistral,
    "mixtral": llama_like.mixtral,
    "nemotron_h": mamba_hybrids.nemotron_h,
    "phi3": llama_like.phi3,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl_text": qwen.qwen2,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen2_vl_text": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen.qwen3_next,
    "qwen3_vl_text": qwen.qwen3_vl,
    "xverse": llama_like.xverse,
}
