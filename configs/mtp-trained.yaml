# A head of your own, inside the target's process. Make it first:
# outrider train HuggingFaceTB/SmolLM2-1.7B-Instruct --prompts prompts.txt --out ~/smol-head
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      speculative_config:
        - {method: mtp, model: ~/smol-head, colocate: true}
        - {method: suffix}
# Under `serve run`, this bounds what Serve's proxy holds for slow clients. See docs/operating.md.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: app.http.proxy:middleware
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
