"""The tools and `tool_choice` of a Responses request, and their translation to chat functions."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from app.api.rendering import Json
from app.protocol.body import Body, Many, by_type
from app.protocol.chat_messages import HostedTool

_HOSTED = "this server runs no tools, and offers the model only function, custom and namespace tools"
_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class _Named(Body):
    model_config = ConfigDict(extra="allow")  # A response echoes the request's tools.

    name: str = Field(min_length=1, max_length=128)
    description: str | None = None


class FunctionTool(_Named):
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        return {"description": self.description, "parameters": self.parameters, "strict": self.strict}


class InputFormat(Body):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class CustomTool(_Named):
    """A tool that takes free text. Models know only functions, so it is shown as one with one argument."""

    format: InputFormat | None = None

    @property
    def grammar(self) -> str:
        format = self.format
        if not (format and format.definition):
            return ""
        return f"The input must follow this {format.syntax} grammar:\n{format.definition}"

    def as_function(self) -> Json:
        description = "\n\n".join(filter(None, [self.description, self.grammar]))
        return {"description": description or None, "parameters": _ONE_TEXT}


Callee = FunctionTool | CustomTool
_CALLEES: dict[str | None, type[Body]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(_Named):
    tools: Many[Annotated[Callee | HostedTool, by_type(_CALLEES, HostedTool)]]


Tool = Annotated[Callee | Namespace | HostedTool, by_type(_CALLEES | {"namespace": Namespace}, HostedTool)]
Callees = dict[str, tuple[str | None, Callee]]  # (namespace, tool), by the name that the model sees


def members(tools: Iterable[Tool]) -> list[tuple[str | None, Callee | HostedTool]]:
    """Flattens the namespaces, and pairs each tool with its namespace's name."""
    found: list[tuple[str | None, Callee | HostedTool]] = []
    for tool in tools:
        found += [(tool.name, each) for each in tool.tools] if isinstance(tool, Namespace) else [(None, tool)]
    return found


def callees(tools: Iterable[Tool]) -> Callees:
    return {
        full_name(namespace, tool.name): (namespace, tool)
        for namespace, tool in members(tools)
        if not isinstance(tool, HostedTool)
    }


def functions(tools: Iterable[Tool]) -> list[Json]:
    return [{"name": name} | tool.as_function() for name, (_, tool) in callees(tools).items()]


class NamedChoice(Body):
    type: str
    name: str
    namespace: str | None = None

    @property
    def function(self) -> str:
        return full_name(self.namespace, self.name)


Reference = Annotated[
    NamedChoice | HostedTool,
    by_type(dict.fromkeys(["function", "custom", "namespace"], NamedChoice), HostedTool),
]


def referred(references: Iterable[Reference], names: Iterable[str]) -> list[str]:
    """The `names` that the references select. A reference is to one tool, or to a whole namespace."""
    own = [each for each in references if isinstance(each, NamedChoice)]
    tools = {each.function for each in own if each.type != "namespace"}
    namespaces = tuple({full_name(each.name, "") for each in own if each.type == "namespace"})
    return [name for name in names if name in tools or name.startswith(namespaces)]


class AllowedTools(Body):
    type: str
    mode: Literal["auto", "required"]
    tools: Many[Reference]


_CHOICES: dict[str | None, type[Body]] = {
    "function": NamedChoice,
    "custom": NamedChoice,
    "allowed_tools": AllowedTools,
}
ToolChoice = (
    Literal["none", "auto", "required"] | Annotated[NamedChoice | AllowedTools, by_type(_CHOICES, _HOSTED)]
)
