"""vLLM's `LoRARequest`."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter in PEFT's format. It is read at its first use, and again under another id or path."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
