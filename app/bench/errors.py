"""The benchmark's one error."""


class BenchError(Exception):
    """Its message is written for the user."""
