"""Weights in the block types of GGUF files, whether read from such a file or rounded as they load."""
