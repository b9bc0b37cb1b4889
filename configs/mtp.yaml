# A mixture of experts on four 80 GB GPUs, with its own MTP layer on a fifth. Needs the vllm extra.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: zai-org/GLM-4.5-Air
      backend: vllm
      tensor_parallel_size: 4
      max_model_len: 32768
      max_num_batched_tokens: 4096
      speculative_config: {method: mtp}
# Under `serve run`, this bounds what Serve's proxy holds for slow clients. See docs/operating.md.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: app.http.proxy:middleware
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
