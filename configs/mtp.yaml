# A mixture of experts on four 80 GB GPUs, with its own MTP layer on a fifth. Needs the vllm extra.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: zai-org/GLM-4.5-Air
      backend: vllm
      tensor_parallel_size: 4
      max_model_len: 32768
      max_num_batched_tokens: 4096
      speculative_config: {method: mtp}
