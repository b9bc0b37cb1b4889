"""Tables of the pinned vLLM's arguments that are not Outrider's keys: forwarded, refused or without effect.

In a reason for refusal, backticks mark a config key, which is shown as a flag on a command line.
"""

from typing import Any


def _each(names: str, value: Any = None) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


# Only vLLM's engine can honour these, so they go to `engine_args`.
FORWARDED_TO_ENGINE = frozenset(
    _each("""
    additional_config aggregate_engine_logging all2all_backend allow_deprecated_quantization
    attention_backend attention_config block_size code_revision compilation_config config_format
    cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cpu_offload_gb cpu_offload_params
    cudagraph_capture_sizes dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate
    decode_context_parallel_size disable_custom_all_reduce disable_hybrid_kv_cache_manager
    disable_sliding_window distributed_timeout_seconds enable_batch_sharded_sampling enable_chunked_prefill
    enable_cumem_allocator enable_ep_weight_filter enable_eplb enable_expert_parallel
    enable_extensible_kv_cache enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing
    enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint engram_config eplb_config
    expert_placement_strategy fail_on_environ_validation gdn_prefill_backend hf_overrides ignore_patterns
    ir_op_priority jit_monitor_mode jit_monitor_verbose kda_decode_backend kda_prefill_backend kernel_config
    kv_cache_dtype kv_cache_dtype_skip_layers kv_cache_memory_bytes kv_sharing_fast_prefill linear_backend
    load_format long_prefill_token_threshold long_prefill_token_threshold_adaptive mamba_backend
    mamba_block_size mamba_cache_dtype mamba_cache_philox_rounds mamba_config mamba_prefill_backend
    mamba_ssm_cache_dtype mamba_ssu_algorithm masked_token_ids max_cudagraph_capture_size
    max_num_scheduled_tokens max_parallel_loading_workers model_class_overrides model_impl
    model_loader_extra_config model_weights moe_backend monokernel num_gpu_blocks_override offload_backend
    offload_group_size offload_num_in_group offload_params offload_prefetch_step optimization_level
    performance_mode prefix_cache_retention_interval prefix_caching_hash_algo prefix_match_unit
    pt_load_map_location quantization_config replayssm_buffer_len safetensors_load_strategy
    safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_reserve_full_isl
    shuffle_safetensors_files sparse_indexer_topk_backend swa_bounded_replay use_fp64_gumbel use_replayssm
    use_tqdm_on_load watermark
    """)
)

_ONLY_TEXT = "Outrider serves text only, and loads no encoder"
_REASONS = {
    _ONLY_TEXT: """
        allowed_local_media_path allowed_media_domains disable_chunked_mm_input enable_mm_embeds
        enable_mm_processor_stats encoder_cache_size interleave_mm_strings language_model_only
        limit_mm_per_prompt media_io_kwargs mm_device_do_normalize mm_encoder_attn_backend
        mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_path mm_encoder_only mm_encoder_tp_mode mm_hasher_algorithm
        mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type mm_processor_device
        mm_processor_kwargs mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc
        mm_tensor_refs_config enable_shm_tensor_arena skip_mm_profiling trust_request_mm_kwargs
        video_pruning_method video_pruning_rate""",
    "`max_loras` and `max_lora_rank` are the only settings of adapters, which all stay in host memory": """
        default_mm_loras enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
        enable_tower_connector_lora fully_sharded_loras lora_dtype lora_split_k_reduction lora_target_modules
        max_cpu_loras max_expert_lora_rank max_lora_cls_labels specialize_active_lora""",
    "Outrider only generates text, token by token": """
        convert diffusion_config enable_flash_late_interaction io_processor_plugin pooler_config runner
        task""",
    "a model is split only by `tensor_parallel_size`": """
        pipeline_parallel_size pp_microbatch_min_tokens prefill_context_parallel_size""",
    "Ray places the workers, and --address joins a cluster of several nodes": """
        data_parallel_address data_parallel_backend data_parallel_rpc_port distributed_executor_backend
        headless headless_client_handshake_address master_addr master_port nnodes node_rank
        ray_workers_use_nsight""",
    "Ray chooses the GPUs, among those in CUDA_VISIBLE_DEVICES": "device_ids",
    "`cpu_cores` pins a worker": "numa_bind numa_bind_cpus numa_bind_nodes",
    "replicas are independent and share one address, so set `num_replicas` or `autoscaling_config`": """
        data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb
        data_parallel_hybrid_lb data_parallel_multi_port_external_lb data_parallel_rank
        data_parallel_size_local data_parallel_start_rank data_parallel_supervisor_port
        dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
        disable_nccl_for_dp_synchronization dp_supervisor_probe_failure_threshold
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s dp_sync_interval elastic_ep_max_dp_size
        enable_dbo enable_elastic_ep ubatch_size""",
    "each round waits for the last one's verdict": "async_scheduling async_scheduling_depth",
    "the router admits requests by `scheduling_policy`, up to `max_num_seqs`": """
        cache_aware_admission_threshold cache_aware_admission_window max_num_active_seqs
        prefill_schedule_interval scheduler_cls""",
    "`max_waiting_requests` bounds the queue": "max_num_queued_reqs max_num_queued_tokens",
    "a replica's cache stays on its device, and `kv_cache_tokens` sizes it": """
        ec_events_config ec_manager_config ec_transfer_config kv_events_config kv_offloading_backend
        kv_offloading_size kv_transfer_config max_async_kv_loads_per_step max_num_inflight_kv_loads
        swap_space""",
    "`enable_sleep_mode` is the only setting of sleep, and an update has all of the weights": """
        checkpoint_prepare_on_startup enable_nccl_comm_suspend sleep_mode_backend sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names""",
    "Outrider itself restarts a failed worker, and finishes requests before it stops": """
        enable_fault_tolerance fault_tolerance_config shutdown_timeout watchdog_config""",
    "Outrider loads no plugins": """
        logits_processors middleware reasoning_parser_plugin tool_parser_plugin worker_cls
        worker_extension_cls""",
    "Outrider's own statistics are at /metrics and /stats": """
        collect_detailed_traces cudagraph_metrics custom_histogram_buckets disable_log_stats
        enable_logging_iteration_details enable_mfu_metrics enable_per_request_metrics
        enable_server_load_tracking kv_cache_metrics kv_cache_metrics_sample otlp_traces_endpoint
        per_request_spec_decode_metrics profiler_config show_hidden_metrics_for_version""",
    "prompts and answers are never logged, and `access_log` has a line for each request": """
        disable_log_requests enable_log_deltas enable_log_outputs enable_log_requests max_log_len""",
    "the log has one level and format, and only `access_log` can be turned off": """
        log_config_file log_error_stack log_level logging_config uvicorn_log_level""",
    "Outrider speaks plain HTTP over TCP, so put a proxy in front of it": """
        enable_ssl_refresh grpc grpc_port h11_max_header_count h11_max_incomplete_event_size root_path
        ssl_ca_certs ssl_cert_reqs ssl_certfile ssl_ciphers ssl_keyfile uds""",
    "Outrider's routes and replies have no such setting": """
        anthropic_disabled_thinking_effort aux_output_config cohere_format cohere_is_reasoning_model
        disable_fastapi_docs enable_offline_docs enable_prompt_embeds enable_return_routed_experts
        enable_scale_out enable_tokenizer_info_endpoint enable_trace_replay fingerprint_mode
        fingerprint_value max_tokenize_tokens reasoning_config reasoning_effort_map renderer_num_workers
        response_role return_sampling_mask sse_keep_alive_interval
        watermark_config""",
    "each request can ask for it, with return_tokens_as_token_ids": "return_tokens_as_token_ids",
    "each round's tokens are streamed at once": "stream_interval",
    "a reply always has its usage's details and X-Request-Id": """
        enable_prompt_tokens_details enable_request_id_headers""",
    "a stream has its usage when the request sets stream_options.include_usage": "enable_force_include_usage",
    "a request's tool_choice, and each tool's strict, say how tools are called": """
        enable_auto_tool_choice exclude_tools_when_tool_choice_none tool_strict_level""",
    "Outrider runs no tools itself": "tool_server",
    "`reasoning_parser` says whether reasoning is returned apart": "enable_reasoning",
    "`chat_template` is the only template, and it gets a message's content as a string": """
        chat_template_content_format trust_request_chat_template""",
    "Outrider always loads a tokenizer, and tells its kind from its files": """
        skip_tokenizer_init tokenizer_mode tokens_only""",
    "structured output always uses llguidance": "guided_decoding_backend structured_outputs_config",
    "the config is read from the model's files, and `hf_overrides` changes it": """
        hf_config_path rope_scaling rope_theta""",
    "it is now part of `speculative_config`": """
        ngram_prompt_lookup_max ngram_prompt_lookup_min num_speculative_tokens speculative_model""",
    "Ray shows a config to anyone who can reach it, so set HF_TOKEN": "hf_token",
    "Ray shows a config to anyone who can reach it, so use --api-key or set OUTRIDER_API_KEY": "api_key",
    "it belongs in http_options": "host port",
}
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}

# These values ask for what both backends do anyway, so they are accepted. So is False, for most switches.
NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    **_each(
        """enable_auto_tool_choice enable_chunked_prefill enable_prompt_tokens_details enable_reasoning
        enable_request_id_headers disable_log_requests hf_token language_model_only""",
        (True,),
    ),
    **_each(
        """decode_context_parallel_size nnodes pipeline_parallel_size
        prefill_context_parallel_size stream_interval""",
        (1,),
    ),
    **_each("cpu_offload_gb mm_processor_cache_gb node_rank swap_space", (0,)),
    **_each(
        "attention_backend kv_cache_dtype mamba_cache_dtype mamba_ssm_cache_dtype moe_backend",
        ("auto",),
    ),
    **_each("additional_config compilation_config hf_overrides mm_processor_kwargs", ({},)),
    **_each("disable_log_stats skip_mm_profiling", (True, False)),
    # TRL always passes this. It calls the routes that this adds only for images, which are not served.
    "enable_scale_out": (True, False),
    **_each("runner task", ("auto", "generate")),
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "data_parallel_backend": ("mp", "ray"),
    "distributed_executor_backend": ("mp", "ray", "uni"),
    "guided_decoding_backend": ("auto", "guidance"),
    "load_format": ("auto", "safetensors"),
    "log_level": ("INFO", "info"),
    "lora_dtype": ("auto",),
    "model_impl": ("auto", "vllm"),  # TRL passes `vllm`, which rules out only transformers' implementation.
    "response_role": ("assistant",),
    "structured_outputs_config": ({}, {"backend": "auto"}, {"backend": "guidance"}),
    "tokenizer_mode": ("auto", "hf", "mistral"),
    "uvicorn_log_level": ("info",),
}
# vLLM turns these switches on, or decides them itself, by default. False therefore has an effect.
ON_UNLESS_GIVEN = frozenset(
    _each("""
    dcp_q_replicate disable_hybrid_kv_cache_manager enable_batch_sharded_sampling enable_extensible_kv_cache
    enable_flashinfer_autotune monokernel scheduler_reserve_full_isl swa_bounded_replay use_tqdm_on_load
    """)
)
# The flags that take no value.
SWITCHES = ON_UNLESS_GIVEN | {
    *(
        name
        for name in (*FORWARDED_TO_ENGINE, *REFUSED)
        if name.startswith(("enable_", "disable_", "skip_", "trust_", "use_"))
    ),
    *_each("""
    aggregate_engine_logging allow_deprecated_quantization async_scheduling checkpoint_prepare_on_startup
    cohere_is_reasoning_model cudagraph_metrics data_parallel_external_lb data_parallel_hybrid_lb
    data_parallel_multi_port_external_lb disable_uvicorn_access_log enforce_eager
    exclude_tools_when_tool_choice_none fail_on_environ_validation fully_sharded_loras grpc headless
    interleave_mm_strings jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill language_model_only
    log_error_stack long_prefill_token_threshold_adaptive mm_device_do_normalize mm_encoder_only numa_bind
    ray_workers_use_nsight return_sampling_mask return_tokens_as_token_ids shuffle_safetensors_files
    sleep_mode_offload_cudagraph specialize_active_lora tokens_only
    """),
}
