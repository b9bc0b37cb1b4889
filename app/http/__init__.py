"""The routes, and the middleware for keys, CORS, logs and limits. Read `routes.py` first."""
