"""Every use of a private or experimental part of vLLM."""
