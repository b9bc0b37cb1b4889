"""The tools of a Responses request, each as a chat's function."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from app.api.body import Body, Many
from app.api.rendering import Json
from app.api.translated import by_type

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
    model_config = ConfigDict(extra="allow")  # a response repeats its tools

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
    """It takes free text. Models know only functions, so they see one with a single argument."""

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
    tools: Many[Annotated[Callee, by_type(_CALLEES, _HOSTED)]]


Tool = Annotated[Callee | Namespace, by_type(_CALLEES | {"namespace": Namespace}, _HOSTED)]


class NamedChoice(Body):
    type: str
    name: str
    namespace: str | None = None

    @property
    def function(self) -> str:
        return full_name(self.namespace, self.name)


class AllowedTools(Body):
    type: str
    mode: Literal["auto", "required"]
    tools: Many[NamedChoice]


_CHOICES: dict[str | None, type[Body]] = {
    "function": NamedChoice,
    "custom": NamedChoice,
    "allowed_tools": AllowedTools,
}
ToolChoice = (
    Literal["none", "auto", "required"] | Annotated[NamedChoice | AllowedTools, by_type(_CHOICES, _HOSTED)]
)
