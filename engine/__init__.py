"""The engine, which knows nothing of Ray. Read `contracts.py` first, and then `rounds/router.py`."""
