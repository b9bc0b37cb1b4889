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
