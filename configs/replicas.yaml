# One to four router and target groups, by load, sharing two draft workers.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 16}
      speculative_config:
        - {method: draft_model, model: HuggingFaceTB/SmolLM2-135M-Instruct, num_workers: 2}
        - {method: suffix}
