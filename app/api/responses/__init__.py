"""Translates OpenAI's Responses API to a chat. Read `request.py` first."""
