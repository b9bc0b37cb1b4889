"""The server's settings, and vLLM's names and flags for them. Read `server.py` first."""
