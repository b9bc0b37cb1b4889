# A 70B target on four 80 GB GPUs, with a 1B draft on a fifth. Needs the vllm extra.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: meta-llama/Llama-3.3-70B-Instruct
      backend: vllm
      tensor_parallel_size: 4
      max_model_len: 32768
      max_num_batched_tokens: 4096
      engine_args: {gpu_memory_utilization: 0.92}
      speculative_config:
        - {method: draft_model, model: meta-llama/Llama-3.2-1B-Instruct}
        - {method: suffix}
# Under `serve run`, this bounds what Serve's proxy holds for slow clients. See docs/operating.md.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: app.http.proxy:middleware
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
