# No second model: guesses are looked up in the request's own text. Good for editing and quoting.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      speculative_config: {method: ngram, prompt_lookup_min: 2, prompt_lookup_max: 4}
# Under `serve run`, this bounds what Serve's proxy holds for slow clients. See docs/operating.md.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: app.http.proxy:middleware
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
