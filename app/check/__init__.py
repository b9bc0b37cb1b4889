"""The measurements of `outrider check`. Read `speculation_check.py` first."""
