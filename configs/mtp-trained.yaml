# A head of your own, inside the target's process. Make it first:
# outrider train HuggingFaceTB/SmolLM2-1.7B-Instruct --prompts prompts.txt --out ~/smol-head
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      speculative_config:
        - {method: mtp, model: ~/smol-head, colocate: true}
        - {method: suffix}
