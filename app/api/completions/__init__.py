"""Renders OpenAI's completions and chat completions. Read `renderer.py` first."""
