"""The fields that SGLang adds to OpenAI's bodies, each at the value that asks for nothing."""

from typing import Any

from sidecar.protocol.idle import ANY

_UNSET = """
    bootstrap_host bootstrap_port bootstrap_room cache_salt custom_labels custom_logit_processor
    custom_params data_parallel_rank disagg_prefill_dp_rank doc_split_options extra_key
    images_config input_ids max_dynamic_patch min_dynamic_patch mm_processor_kwargs priority rid
    routed_dp_rank sampling_logprobs_mode session_id session_params stop_regex task thinking
    video_config watermark
"""

_OFF = """
    return_cached_tokens_details return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask
    return_hidden_states return_input_ids_in_sglext return_meta_info return_output_ids_in_sglext
    return_prompt_token_ids return_routed_experts return_sampling_mask return_spec_tokens_details
    use_audio_in_video
"""

IDLE_EXTENSIONS: dict[str, Any] = (
    dict.fromkeys(_UNSET.split())
    | dict.fromkeys(_OFF.split(), False)
    | {"routed_experts_start_len": 0}
    | dict.fromkeys(("return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64"), ANY)
)

IDLE_IN_EMBEDDINGS: dict[str, Any] = dict.fromkeys(
    ("rid", "priority", "lora_path", "embed_override_token_id", "embed_overrides")
)

IDLE_IN_RESPONSES: dict[str, Any] = {
    "bootstrap_host": None, "bootstrap_port": None, "bootstrap_room": None, "routed_dp_rank": None,
    "disagg_prefill_dp_rank": None, "session_id": None, "extra_key": None, "cache_salt": None,
    "stop": None, "priority": 0, "frequency_penalty": 0, "presence_penalty": 0, "top_k": -1,
    "min_p": 0, "repetition_penalty": 1,
}  # fmt: skip
