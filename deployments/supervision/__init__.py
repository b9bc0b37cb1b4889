"""How actors watch each other for stalls and changes. Read `stalls.py` first."""
