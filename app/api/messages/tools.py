"""The tool definitions of a Messages request, and the content blocks that add and remove tools."""

from typing import Annotated, Any, Literal

from pydantic import Field

from app.api.rendering import Json
from app.api.tool_set import ToolSet
from app.protocol.body import Body, by_type
from app.protocol.chat_messages import HostedTool


class ClientTool(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] = Field(alias="input_schema")
    strict: bool | None = None
    defer_loading: bool | None = None

    def as_function(self) -> Json:
        return {name: value for name, value in self if name != "defer_loading"}


Tool = Annotated[ClientTool | HostedTool, by_type({None: ClientTool, "custom": ClientTool}, HostedTool)]


def first_tools(tools: list[Tool]) -> ToolSet:
    """The initial tools. Deferred ones are included if they need a hosted search, which is not run here."""
    searched = any(isinstance(tool, HostedTool) and tool.type.startswith("tool_search") for tool in tools)
    own = [tool for tool in tools if isinstance(tool, ClientTool)]
    return ToolSet(
        [tool.as_function() for tool in own if searched or not tool.defer_loading],
        [tool.as_function() for tool in own if tool.defer_loading and not searched],
    )


class ToolReference(Body):
    """A block in the result of a client's own tool search, which makes a deferred tool available."""

    tool_name: str

    def apply(self, tools: ToolSet) -> str:
        return tools.add(self.tool_name)


class ChangedTool(Body):
    name: str | None = None
    definition: Tool | None = None


class ToolChange(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool

    def apply(self, tools: ToolSet) -> str:
        name, definition = self.tool.name, self.tool.definition
        if isinstance(definition, ClientTool):
            return tools.define(definition.as_function())
        if name is None:  # The change concerns a hosted tool, which the model never saw.
            return ""
        return tools.add(name) if self.type == "tool_addition" else tools.remove(name)
