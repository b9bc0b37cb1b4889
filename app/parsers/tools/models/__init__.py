"""One file for each model family's tool call syntax. Read `hermes.py` first."""
