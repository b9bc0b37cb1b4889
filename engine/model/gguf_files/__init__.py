"""Models in GGUF files, presented with the config, tokenizer and tensor names of their originals."""
