"""The Draft deployment, and its draft workers and trainers. Read `supervisor.py` first."""
