"""Changes the proposers of a running server."""
