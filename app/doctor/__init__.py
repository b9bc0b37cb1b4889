"""Says whether speculation pays, why not, and what to change. Read `server.py` first."""
