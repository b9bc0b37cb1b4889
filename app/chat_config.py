"""The settings that say how a model chats."""

from typing import Literal

from pydantic import BaseModel, Field


class ChatConfig(BaseModel):
    tool_call_parser: Literal["auto", "hermes", "llama3_json"] = Field(
        "auto", description="How the model writes tool calls: hermes or llama3_json."
    )
    reasoning_parser: Literal["auto", "none", "deepseek_r1", "qwen3"] = Field(
        "auto", description="Whether text in <think> tags is returned apart."
    )
    chat_template: str | None = Field(None, description="A Jinja template, or a file that holds one.")
