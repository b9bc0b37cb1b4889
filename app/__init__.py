"""What users touch: the config, the HTTP API and the command line.

`main.py` builds the Serve application. A request enters at `http/routes.py`.
"""
