"""What every part of a request's body is built from."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or a long list of wrong items makes as many errors


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
