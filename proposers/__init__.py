"""One file for each way of guessing tokens."""
