"""An in-process vLLM engine as the target. Read `target.py` first."""
