"""The model, losses and optimiser that offline and online training share. Read `model.py` first."""
