"""Every use of a private or experimental part of vLLM. Read `engine.py` first."""
