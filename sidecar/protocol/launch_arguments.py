"""SGLang's launch arguments that sidecar lacks, each at the value that asks for nothing.

The names and defaults are those of SGLang 1.0.1, and of 0.5.15, which slime launches.
"""

from typing import Any

from sidecar.config import PAGE_SIZE
from sidecar.protocol.idle import ANY, OneOf

# What sidecar does whether or not it is asked to.
_ANYWAY = {
    "enable_metrics": ANY,
    "enable_cache_report": ANY,
    "enable_draft_weights_cpu_backup": ANY,
    "enable_custom_logit_processor": ANY,
    "skip_server_warmup": ANY,
    "sleep_on_idle": ANY,
    "speculative_adaptive": ANY,
    "speculative_eagle_topk": ANY,  # a draft is one chain, drawn with the noise of its sample
    "lora_strict_loading": ANY,
    "nccl_port": ANY,  # the ranks of one machine find each other without one
    "host": ANY,  # only a server listens, in SGLang too
    "port": ANY,
    "page_size": PAGE_SIZE,
    "grammar_backend": "llguidance",
    "sampling_defaults": OneOf("model", "openai"),  # we never read a checkpoint's
    "schedule_policy": OneOf("fcfs", "lpm"),
}

_OFF = """
    abort_on_priority_when_disabled allow_private_media_hosts
    checkpoint_engine_wait_weights_before_ready checkpoint_prepare_on_startup
    constrained_json_disable_any_whitespace dcp_replicate_q_proj debug_cuda_graph
    decode_state_free_radix_default delete_ckpt_after_loading
    disable_aiter_allreduce_fusion_in_decode disable_aiter_allreduce_fusion_in_prefill
    disable_attn_tp_gather disable_chunked_prefix_cache disable_cuda_graph
    disable_cuda_graph_padding disable_custom_all_reduce disable_decode_cuda_graph
    disable_fast_image_processor disable_flashinfer_autotune
    disable_flashinfer_cutlass_moe_fp4_allgather disable_hybrid_swa_memory
    disable_mamba_decode_tracking disable_multimodal disable_normalize_embedding
    disable_outlines_disk_cache disable_overlap_schedule disable_priority_preemption
    disable_shared_experts_fusion disable_tokenizer_batch_decode
    disaggregation_decode_enable_offload_kvcache disaggregation_decode_enable_radix_cache
    disaggregation_decode_radix_cache_prompt_only disaggregation_enable_kv_checksum
    elastic_ep_rejoin elastic_ep_reuse_cuda_graph enable_adaptive_dispatch_to_encoder
    enable_aiter_allreduce_fusion enable_amd_monokernel enable_attn_tp_input_scattered
    enable_broadcast_mm_inputs_process enable_cp_decode_attn_tp enable_cp_tp_group_sharing
    enable_cudagraph_gc enable_decoder_swa_bounded_replay enable_deepep_waterfill
    enable_deepseek_v4_fp4_indexer enable_dense_mlp_attn_tp
    enable_dp_attention_local_control_broadcast enable_dp_lm_head enable_dsa_cache_layer_split
    enable_dsa_fp4_indexer enable_dsa_fused_indexer enable_dsa_prefill_context_parallel
    enable_dynamic_batch_tokenizer enable_dynamic_chunking enable_elastic_expert_backup
    enable_encoder_swa_bounded_replay enable_eplb enable_expert_distribution_metrics
    enable_flashindexer enable_flashinfer_allreduce_fusion enable_flashmla_prefill_token_packing
    enable_flexkv enable_forward_pass_metrics enable_fp4_indexer
    enable_fused_moe_sum_all_reduce enable_fused_qk_norm_rope enable_hi_engram
    enable_hierarchical_cache enable_hisparse enable_http2 enable_http_worker_reuseport
    enable_int8_mamba_checkpoint enable_kv_cache_sharding enable_layernorm_sp
    enable_layerwise_nvtx_marker enable_lean_attention enable_linear_replayssm
    enable_linear_replayssm_spec enable_linker_mla_dedup enable_lmcache enable_lora_overlap_loading
    enable_mamba_cache_stochastic_rounding enable_megamoe_for_layernorm_sp
    enable_metrics_for_all_schedulers enable_mfu_metrics enable_mis enable_mm_global_cache
    enable_mscclpp enable_multi_layer_eagle enable_nccl_nvls enable_nvidia_megakernel
    enable_p2p_check enable_page_major_kv_layout enable_paged_experts enable_pd_role_switch
    enable_pdmux enable_precise_embedding_interpolation enable_prefill_context_parallel
    enable_prefill_cp enable_prefill_delayer enable_prefill_weight_versions enable_prefix_mm_cache
    enable_priority_scheduling enable_profile_cuda_graph enable_quant_communications
    enable_request_time_stats_logging enable_response_store enable_return_aux_hidden_states
    enable_return_indexer_topk enable_scattered_sconv enable_session_radix_cache
    enable_shared_experts_attn_tp enable_single_batch_overlap enable_ssl_refresh
    enable_streaming_session enable_strict_thinking enable_symm_mem enable_tf32_matmul
    enable_token_space_processor enable_tokenizer_batch_encode enable_torch_compile
    enable_torch_compile_debug_mode enable_torch_symm_mem enable_tp_lm_head_all_to_all enable_trace
    enable_two_batch_overlap enable_uniboost_gamma_ada enable_unified_cache_external_linker
    enable_unified_memory enable_w4a4_mxfp4_megamoe enable_waterfill enable_watermark encoder_only
    enforce_disable_flashinfer_allreduce_fusion enforce_shared_experts_fusion
    experts_shared_outer_loras export_metrics_to_file flashinfer_mla_disable_ragged grpc_mode
    inkling2_loop_share_cache keep_mm_feature_on_device language_model_only language_only
    log_requests log_schedule_decisions lora_use_virtual_experts mlx_enable_sampling
    mm_enable_dp_encoder paged_experts_enable_disk ple_offload_embedding pre_warm_nccl
    prefill_only_disable_kv_cache quantize_and_serve
    remote_instance_weight_loader_start_seed_via_transfer_engine return_input_ids return_output_ids
    schedule_low_priority_values_first show_time_cost speculative_dflash_draft_kv_ring
    speculative_dspark_align_verify_tokens_to_graph_tier speculative_enable_w4a4_mxfp4_megamoe
    speculative_skip_dp_mlp_sync speculative_use_block_verification
    speculative_use_rejection_sampling stream_response_default_include_usage strip_thinking_cache
    triton_attention_reduce_in_fp32 trust_mm_content_hashes trust_request_chat_template use_ray
    uses_mamba_radix_cache watermark_default_enabled watermark_enforce_all
    watermark_skip_first_ngram_calls weight_loader_disable_mmap weight_loader_drop_cache_after_load
    weight_loader_prefetch_checkpoints
"""

_UNSET = """
    admin_api_key allowed_local_media_paths allowed_media_domains api_key aux_hidden_state_capture
    bucket_e2e_request_latency bucket_inter_token_latency bucket_time_to_first_token chat_template
    completion_template constrained_json_max_whitespace_cnt constrained_json_whitespace_pattern
    cp_kv_layout cp_strategy crash_dump_folder cuda_graph_backend_decode cuda_graph_backend_prefill
    cuda_graph_bs_decode cuda_graph_bs_prefill cuda_graph_config cuda_graph_max_bs_decode
    cuda_graph_max_bs_prefill cuda_graph_max_seq_len_prefill cuda_graph_persistence
    cuda_graph_persistence_config cuda_graph_prefill_max_context cuda_graph_tc_compiler
    custom_sigquit_handler custom_weight_loader dcp_comm_backend debug_tensor_dump_input_file
    debug_tensor_dump_layers debug_tensor_dump_output_folder decode_attention_backend
    decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints decoupled_spec_rank
    decrypted_config_file decrypted_draft_config_file deepep_config default_chat_template_kwargs
    default_priority_value dense_dwdp_size disaggregation_decode_extra_slots
    disaggregation_decode_first_token_stream disaggregation_decode_retraction_backup
    disaggregation_ib_device dllm_algorithm dllm_algorithm_config download_dir dsa_decode_backend
    dsa_prefill_backend elastic_ep_backend elastic_ep_initial_size encoder_register_urls
    encoder_urls engram_config ep_dispatch_algorithm ep_join_mode eplb_rebalance_layers_per_chunk
    expert_distribution_recorder_buffer_size expert_distribution_recorder_mode
    export_metrics_to_file_dir extra_metric_labels fastapi_root_path flashinfer_a2a_dispatch_type
    flashinfer_allreduce_fusion_backend flashinfer_autotune_skip_ops flexkv_config_file
    forward_hooks forward_pass_metrics_ipc_name forward_pass_metrics_worker_id gated_launch_port
    gc_threshold generation_tokens_buckets grpc_http_sidecar_port grpc_port grpc_worker_threads
    hf_chat_template_name hi_engram_config hicache_host_memory_mode hicache_storage_backend
    hicache_storage_backend_extra_config hicache_storage_head_partition
    hicache_storage_layer_partition hisparse_config indexer_kv_cache_dtype inkling2_loop_num_passes
    inkling2_tool_call_author_name_mode int8_mamba_ckpt_size kt_cpuinfer
    kt_max_deferred_experts_per_token kt_num_gpu_experts kt_weight_path kv_events_config
    limit_mm_data_per_request linear_attn_decode_backend linear_attn_prefill_backend
    linear_attn_verify_backend lmcache_config_file load_publish_endpoint log_level_http
    log_requests_target mamba_max_states_per_path mamba_ssm_dtype max_ep_size max_host_loras
    max_loaded_loras max_mamba_cache_size max_queued_requests max_running_requests_cap
    media_url_timeout min_free_slots_delay mm_attention_backend mm_feature_transport
    mm_preprocess_cache_size_mb mm_process_config model_checksum modelexpress_config
    modelopt_checkpoint_restore_path modelopt_checkpoint_save_path modelopt_export_path
    modelopt_quant moe_ascend_ops_config moe_dense_tp_size mooncake_ib_device msprobe_dump_config
    numa_node otlp_service_name paged_experts_host_memory_gb paged_experts_num_resident
    pdmux_config_path ple_offload_dir pp_max_micro_batch_size preferred_sampling_params
    prefill_attention_backend prefill_decode_interval prefill_delayer_forward_passes_buckets
    prefill_delayer_max_delay_ms prefill_delayer_queue_min_ratio
    prefill_delayer_token_usage_low_watermark prefill_delayer_wait_seconds_buckets
    prefill_max_requests prompt_tokens_buckets radix_cache_backend radix_eviction_policy_config
    reasoning_parser remote_instance_weight_loader_seed_instance_ip
    remote_instance_weight_loader_seed_instance_service_port
    remote_instance_weight_loader_send_weights_group_ports return_aux_hidden_state_layer_ids
    return_hidden_states_mode rl_on_policy_target rl_quant_profile sampling_backend
    served_model_name shared_experts_dwdp_size shared_experts_tp_size sidecar sidecar_args
    soft_watchdog_timeout spec_trace_dir speculative_adaptive_config speculative_dflash_block_size
    speculative_dfly_block_size speculative_draft_attention_backend speculative_draft_kv_cache_dtype
    speculative_draft_model_quantization speculative_draft_sink_size speculative_draft_window_size
    speculative_dspark_block_size speculative_dspark_confidence_sts_path
    speculative_dspark_lm_head_dtype speculative_dspark_sps_table_path speculative_moe_a2a_backend
    speculative_moe_runner_backend speculative_ngram_external_corpus_path speculative_token_map
    ssl_ca_certs ssl_certfile ssl_keyfile ssl_keyfile_password stat_loggers swa_prefix_tails
    tokenizer_metrics_allowed_custom_labels tool_call_parser tool_server training_free_loop
    triton_attention_split_tile_size unified_cache_external_linker_config uno_lora_path
    uvicorn_access_log_exclude_prefixes warmups watermark_config watermark_context_history_size
    watermark_key watermark_key_b watermark_keys watermark_ngram_len watermark_num_candidates
    weight_cache_socket
"""

_DEFAULTS = {
    "allow_local_media_files": True, "asr_max_buffer_seconds": 60,
    "asr_max_concurrent_sessions": 32, "attn_cp_size": 1,
    "batch_notify_size": 16, "bf16_gemm_backend": "auto", "boundary_reduction": "auto",
    "c128_page_size": 16, "cpu_offload_gb": 0, "dcp_size": 1, "decode_log_interval": 40,
    "decoupled_spec_role": "null", "deepep_dispatcher_output_dtype": "auto", "deepep_mode": "auto",
    "deepep_v2_mode": "direct", "detokenizer_worker_num": 1, "device_lora_eviction_policy": "lru",
    "disaggregation_bootstrap_port": 8998, "disaggregation_decode_allocation_policy": "early",
    "disaggregation_decode_host_receive_threshold": 1.0,
    "disaggregation_decode_polling_interval": 1, "disaggregation_max_top_logprobs_num": 128,
    "disaggregation_mode": "null", "disaggregation_transfer_backend": "mooncake", "dllm_fdfo": True,
    "dsa_paged_mqa_logits_backend": "auto", "dsa_prefill_cp_mode": "round-robin-split",
    "dsa_topk_backend": "sgl-kernel", "dsa_triton_union": 0, "dsv4_attn_backend": "auto",
    "dsv4_prefill_backend": "auto", "dwdp_size": 1, "dynamic_batch_tokenizer_batch_size": 32,
    "dynamic_batch_tokenizer_batch_timeout": 0.002, "elastic_ep_retiree_lifecycle": "self_exit",
    "elastic_ep_scale_timeout": 600, "encoder_bootstrap_port": 8997,
    "encoder_transfer_backend": OneOf("auto", "zmq_to_scheduler"),
    "engine_info_bootstrap_port": 6789,
    "ep_join_rank_offset": 0, "ep_num_redundant_experts": 0, "ep_size": 1, "eplb_algorithm": "auto",
    "eplb_min_rebalancing_utilization_threshold": 1.0, "eplb_rebalance_num_iterations": 1000,
    "expert_balancedness_report_mode": "off", "file_storage_path": "sglang_storage",
    "flashinfer_mxfp4_moe_precision": "default", "fp4_gemm_runner_backend": "auto",
    "fp8_gemm_runner_backend": "auto", "fuseep_mode": 2, "gc_freeze_on_idle_secs": 0.0,
    "gc_warning_threshold_secs": 0.0, "gpu_id_step": 1, "grpc_response_timeout_secs": 300,
    "hicache_host_memory_fraction": 0.8, "hicache_io_backend": "kernel",
    "hicache_mem_layout": "page_first", "hicache_ratio": 2.0, "hicache_size": 0,
    "hicache_storage_key_scheme": "rank-suffix", "hicache_storage_prefetch_policy": "timeout",
    "hicache_storage_prefetch_retry_max_attempts": 8,
    "hicache_storage_prefetch_retry_poll_interval": 8, "hicache_write_policy": "write_through",
    "http2_initial_connection_window_size": 1048576, "http2_max_concurrent_streams": 200,
    "hybrid_cache_checkpoints_level": 2, "image_processor_backend": "auto",
    "init_expert_location": "trivial", "kt_method": "AMXINT4", "kt_threadpool_count": 2,
    "kv_canary": "none", "kv_canary_real_data": "none", "kv_canary_sweep_interval": 0,
    "layernorm_sp_min_tokens": 0, "linear_attn_backend": "triton", "linear_replayssm_cache_len": 16,
    "lm_head_vp_size": 1, "load_balance_method": "auto", "load_snapshot_publish_interval": 15,
    "log_requests_format": "text", "log_requests_level": 2, "lora_backend": "csgmv",
    "lora_drain_wait_threshold": 0.0, "lora_eviction_policy": "lru", "mamba_backend": "triton",
    "mamba_cache_philox_rounds": 0, "mamba_full_memory_ratio": 0.9,
    "mamba_radix_cache_strategy": "auto", "mamba_track_interval": 256, "max_lora_chunk_size": 16,
    "max_prefill_tokens": 16384, "media_url_max_file_size_mb": 64,
    "mm_global_cache_backend": "mooncake", "mm_io_worker_num": 0, "mm_processor_worker_num": 0,
    "model_config_parser": "auto", "model_loader_extra_config": "{}", "moe_a2a_backend": "none",
    "moe_dp_size": 1, "moe_runner_backend": "auto", "num_continuous_decode_steps": 1,
    "num_reserved_decode_tokens": 512, "offload_group_size": -1, "offload_mode": "cpu",
    "offload_num_in_group": 1, "offload_prefetch_step": 1, "optimistic_prefill_attempts": 0,
    "optimistic_prefill_retries": 0, "otlp_traces_endpoint": "localhost:4317",
    "ple_offload_backend": "pinned", "pp_async_batch_depth": 0, "pp_size": 1,
    "prefill_cp_mode": "in-seq-split", "prefill_decode_interval_min_bs": 0,
    "prefill_delayer_fill_ratio": 0.9, "prefill_delayer_kv_high_watermark": 0.9,
    "prefill_delayer_max_delay_passes": 30, "prefill_delayer_mode": "legacy",
    "prefill_delayer_stall_ticks": 10, "prefill_delayer_ttft_ticks": 200,
    "prefill_kv_cache_dequant_dtype": "auto", "priority_scheduling_preemption_threshold": 10,
    "qsa_indexer_dtype": "auto", "radix_eviction_policy": "lru",
    "remote_instance_weight_loader_backend": "nccl", "retraction_policy": "length",
    "sampling_mask_max_tokens": 4096,
    "schedule_conservativeness": 1.0, "scheduler_recv_interval": 1,
    "shortest_prefill_aging_factor": 0.0, "sm_group_num": 8,
    "speculative_accept_threshold_acc": 1.0, "speculative_accept_threshold_single": 1.0,
    "speculative_attention_mode": "prefill", "speculative_boundary_reduction": "rs+rsv",
    "speculative_domino_candidate_pool_size": 2048, "speculative_dsa_topk_backend": "sgl-kernel",
    "speculative_ngram_external_corpus_max_tokens": 10000000,
    "speculative_ngram_external_sam_budget": 0, "speculative_ngram_match_type": "BFS",
    "speculative_ngram_max_bfs_breadth": 10, "speculative_ngram_max_trie_depth": 18,
    "speculative_ngram_min_bfs_breadth": 1, "startup_weight_load_mode": "serial",
    "stream_interval": 1, "swa_full_tokens_ratio": 0.8, "tbo_token_distribution_threshold": 0.48,
    "tokenizer_backend": "huggingface", "tokenizer_metrics_custom_labels_header": "x-custom-labels",
    "tokenizer_mode": "auto", "tokenizer_worker_num": 1, "torch_compile_max_bs": 32,
    "trace_modules": "request", "triton_attention_num_kv_splits": 8, "uniboost_gamma": 10.0,
    "unified_cache_external_linker_backend": "mooncake", "watchdog_timeout": 300,
    "watermark_algorithm": "gumbel", "watermark_context_window": 4,
    "watermark_max_probability": 1.0, "watermark_mixing_probability": 0.5,
    "weight_cache_mode": "off", "weight_cache_timeout": 1800, "weight_cache_transport": "auto",
    "weight_loader_prefetch_num_threads": 4, "weight_version": "default",
}  # fmt: skip

IDLE_ARGUMENTS: dict[str, Any] = (
    dict.fromkeys(_OFF.split(), False) | dict.fromkeys(_UNSET.split()) | _DEFAULTS | _ANYWAY
)

# Settings that we have too, and that SGLang fills in even when their feature is off.
IDLE_WITHOUT_LORA = {"max_loras_per_batch": 8, "max_device_loras": 8}
IDLE_WITHOUT_NGRAMS = {"speculative_ngram_capacity": 10_000_000}
IDLE_ON_ONE_MACHINE = {"dist_init_addr": ANY}
