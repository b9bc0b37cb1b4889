"""Receives weights from a trainer, as vLLM's NCCL weight-transfer engine does. Start with `receiver.py`."""
