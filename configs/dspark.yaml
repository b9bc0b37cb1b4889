# Qwen3-8B with a DSpark head, which vLLM runs inside the target. Needs the vllm extra and one GPU.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: Qwen/Qwen3-8B
      backend: vllm
      speculative_config: {method: dspark, model: deepseek-ai/dspark_qwen3_8b_block7}
