"""The config keys for the chat template, the tool call parser and the reasoning parser."""

from typing import Any, Literal

from pydantic import BaseModel, Field

ToolCallParser = Literal[
    "auto",
    "deepseek_v3",
    "deepseek_v31",
    "gemma4",
    "glm45",
    "glm47",
    "hermes",
    "llama3_json",
    "llama4_json",
    "mistral",
    "openai",
    "phi4_mini_json",
    "qwen3_coder",
    "qwen3_xml",
]
ReasoningParser = Literal[
    "auto", "none", "deepseek_r1", "deepseek_v3", "gemma4", "glm45", "mistral", "openai_gptoss", "qwen3"
]


class ChatConfig(BaseModel):
    tool_call_parser: ToolCallParser = Field(
        "auto", description="How the model writes tool calls, by vLLM's name. auto goes by the chat template."
    )
    reasoning_parser: ReasoningParser = Field(
        "auto", description="How the model marks its thinking, by vLLM's name. none leaves it in the text."
    )
    chat_template: str | None = Field(None, description="A Jinja template, or a file that holds one.")
    default_chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Variables for the chat template, where a request does not set them."
    )
