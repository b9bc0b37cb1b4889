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
