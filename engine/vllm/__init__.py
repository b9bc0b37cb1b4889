"""vLLM as the target."""
