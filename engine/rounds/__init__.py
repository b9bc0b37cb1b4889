"""The engine loop, without torch: admit, propose, verify and commit. Read `router.py` first."""
