"""The models of request bodies, their limits, and error bodies. Read `requests.py` first."""
