# Draft and target on a core each. Having its own hardware, the draft works while the target verifies.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      device: cpu
      cpu_cores: [0]
      speculative_config:
        - {method: draft_model, model: HuggingFaceTB/SmolLM2-135M-Instruct, device: cpu, cpu_cores: [1]}
        - {method: suffix}
# Under `serve run`, this bounds what Serve's proxy holds for slow clients. See docs/operating.md.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: app.http.proxy:middleware
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
