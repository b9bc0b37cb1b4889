"""The Ray actors around the engine, with a folder for each role. Read `router/supervisor.py` first."""
