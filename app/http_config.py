"""The settings of the HTTP layer."""

from pydantic import BaseModel


class HttpConfig(BaseModel):
    pass
