"""`outrider run-batch`: answers the requests of an OpenAI batch file. Start with `run.py`."""
