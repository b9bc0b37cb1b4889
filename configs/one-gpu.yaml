# Draft and target on a single GPU, with shares of your own. Without these, the models' sizes decide.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      gpu_fraction: 0.8
      speculative_config:
        - {method: draft_model, model: HuggingFaceTB/SmolLM2-135M-Instruct, gpu_fraction: 0.2}
        - {method: suffix}
# Under `serve run`, this bounds what Serve's proxy holds for slow clients. See docs/operating.md.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: app.http.proxy:middleware
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
