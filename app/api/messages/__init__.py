"""Translates Anthropic's Messages API to a chat. Read `request.py` first."""
