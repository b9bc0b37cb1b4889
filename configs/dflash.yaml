# A DFlash head on the target's GPU.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: Qwen/Qwen3-8B
      max_model_len: 8192
      speculative_config: {method: dflash, model: z-lab/Qwen3-8B-DFlash-b16, colocate: true}
