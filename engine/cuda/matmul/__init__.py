"""Products with plain and quantised weights, summed in one order. Read `linear.py` first."""
