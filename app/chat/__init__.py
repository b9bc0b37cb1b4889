"""Turns a chat's history into a prompt and an output grammar. Read `prepared_chat.py` first."""
