# The default pair with a 4-bit target: its weights take a third of the memory, and of the time to read.
# The first start quantises the checkpoint, and later ones read the result from the cache.
# A GGUF file needs no quantization key: `model: bartowski/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M`.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      quantization: int4
      speculative_config:
        - method: draft_model
          model: HuggingFaceTB/SmolLM2-135M-Instruct
        - method: suffix
# Under `serve run`, this bounds what Serve's proxy holds for slow clients. See docs/operating.md.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: app.http.proxy:middleware
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
