"""A benchmark client for any OpenAI-compatible server."""
