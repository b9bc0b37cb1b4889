# The target split over two ranks. With GPUs this takes three: one for each rank and one for the draft.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      tensor_parallel_size: 2
      speculative_config:
        - {method: draft_model, model: HuggingFaceTB/SmolLM2-135M-Instruct}
        - {method: suffix}
