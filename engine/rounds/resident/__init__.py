"""The first rank's side of rounds whose state stays on the device. Read `rounds.py` first."""
