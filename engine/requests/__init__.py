"""One request's tokens, text, stop conditions and token masks. Read `request.py` first."""
