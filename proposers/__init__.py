"""One file for each speculation method. Read `ngram.py` first, which is the shortest."""
