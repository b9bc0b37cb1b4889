"""The exception that ends a benchmark."""


class BenchError(Exception):
    """The benchmark cannot run or be saved. The message is written for the user."""
