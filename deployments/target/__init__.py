"""The Target deployment, and its tensor-parallel ranks. Read `supervisor.py` first."""
