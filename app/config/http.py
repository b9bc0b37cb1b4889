"""The config keys of the HTTP layer: model aliases, request seeds, CORS and the access log."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class HttpConfig(BaseModel):
    served_model_aliases: list[Annotated[str, Field(min_length=1)]] = Field(
        [], description="Further names of the model in the API."
    )
    seed: int | None = Field(None, strict=True, description="Decides the seeds of requests that give none.")
    allowed_origins: list[str] | None = Field(
        None,
        description="The origins whose pages may call the API. By default localhost, or any with an API key.",
    )
    allowed_methods: list[str] = Field(["*"], description="The methods that those pages may use.")
    allowed_headers: list[str] = Field(["*"], description="The headers that those pages may send.")
    allow_credentials: bool = Field(False, description="Let those pages send the browser's cookies.")
    access_log: bool = Field(True, description="Log a line for each HTTP request.")
    disable_access_log_for_endpoints: list[str] = Field(
        ["/health", "/metrics", "/stats", "/doctor"],
        description="The paths that the access log leaves out, separated by commas.",
    )

    @field_validator(
        "allowed_origins",
        "allowed_methods",
        "allowed_headers",
        "disable_access_log_for_endpoints",
        mode="before",
    )
    @classmethod
    def _split(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",") if part.strip()]
        return [] if value is None else value

    @field_validator("allowed_origins")
    @classmethod
    def _check_origins(cls, origins: list[str]) -> list[str]:
        # Origins are compared exactly, so they are normalised to a browser's spelling.
        spelled = [origin.lower().removesuffix("/") for origin in origins]
        for origin in spelled:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(f"{origin!r} is neither * nor an origin such as https://example.com:8443")
        return spelled

    @field_validator("allowed_methods", "allowed_headers")
    @classmethod
    def _check_names(cls, names: list[str]) -> list[str]:
        for name in names:
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a name in HTTP")
        return names

    @field_validator("disable_access_log_for_endpoints")
    @classmethod
    def _check_paths(cls, paths: list[str]) -> list[str]:
        for path in paths:
            if not path.startswith("/"):
                raise ValueError(f"{path!r} is not a path such as /health")
        return paths
