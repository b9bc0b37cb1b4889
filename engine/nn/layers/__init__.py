"""One file for each kind of sublayer. Read `base.py` first."""
