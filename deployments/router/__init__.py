"""The Router deployment, and the actor that runs the rounds. Read `supervisor.py` first."""
