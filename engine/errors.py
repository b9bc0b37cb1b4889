"""Errors whose messages are written for the user."""

TOO_LONG = "context_length_exceeded"  # Agents shorten their history when they see this error code.


class ConfigError(Exception):
    """The server cannot start as configured."""


class RequestError(Exception):
    """One request cannot be served. `status` is the HTTP status that says why."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, status, param, code)
        self.message, self.status, self.param, self.code = message, status, param, code

    def __str__(self) -> str:
        return self.message


class TargetLostError(Exception):
    """The target died or stalled, and its KV cache and requests are gone."""


class DraftLostError(Exception):
    """A draft worker died or missed its deadline."""
