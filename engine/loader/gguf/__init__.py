"""Presents a GGUF file with the config, tokenizer and tensor names of its original model.

Read `model.py` first.
"""
