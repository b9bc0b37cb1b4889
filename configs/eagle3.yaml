# An EAGLE-3 head on a GPU of its own.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: meta-llama/Llama-3.1-8B-Instruct
      max_model_len: 8192
      speculative_config: {method: eagle3, model: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B}
