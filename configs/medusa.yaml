# Medusa's heads on the target's GPU. The target must have safetensors weights, so save this one
# to a folder with transformers first: lmsys/vicuna-7b-v1.3.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: ~/vicuna-7b-v1.3
      speculative_config: {method: medusa, model: FasterDecoding/medusa-vicuna-7b-v1.3, colocate: true}
# Under `serve run`, this bounds what Serve's proxy holds for slow clients. See docs/operating.md.
controller_options:
  runtime_env:
    env_vars:
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: app.http.proxy:middleware
      RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S: "600"
      RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S: "2"
