# Medusa's heads on the target's GPU. The target must have safetensors weights, so save this one
# to a folder with transformers first: lmsys/vicuna-7b-v1.3.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: outrider
    import_path: app.main:build
    args:
      model: ~/vicuna-7b-v1.3
      speculative_config: {method: medusa, model: FasterDecoding/medusa-vicuna-7b-v1.3, colocate: true}
