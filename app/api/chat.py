"""How one chat is put to the model, and how its answer is to be read."""

from dataclasses import dataclass, replace

from app.api import constraints, history, reasoning, schemas
from app.api.conversation import Function, NamedTool
from app.api.pieces import Arguments, Call, Piece, Text, Thought
from app.api.prompts import Prompts
from app.api.requests import ChatBody
from app.api.tools import FORMATS, ToolCalls, ToolFormat
from engine.errors import RequestError
from engine.rounds.request import Generation


class Reader:
    """Reads one answer as it arrives."""

    def __init__(self, phase: reasoning.Phase, tools: ToolCalls | None) -> None:
        self._reasoning, self._tools = reasoning.Reasoning(phase), tools

    def add(self, text: str, last: bool) -> list[Piece]:
        thought, text = self._reasoning.add(text, last)
        text, calls = self._tools.add(text, last) if self._tools else (text, [])
        pieces: list[Piece] = [piece for piece in (Thought(thought), Text(text)) if piece.text]
        for function in [call["function"] for call in calls]:
            pieces += [Call(function["name"])] if "name" in function else []
            pieces.append(Arguments(function["arguments"]))
        return pieces


@dataclass(frozen=True, slots=True)
class Chat:
    prompt: tuple[int, ...]
    grammar: str | None
    phase: reasoning.Phase
    tool_format: ToolFormat | None  # None where the answer is not searched for calls
    functions: list[Function]
    most_calls: int | None
    needs_special_tokens: bool  # because its markers are among them
    warnings: tuple[str, ...] = ()  # for the client: what its schemas ask that cannot be enforced

    def reader(self) -> Reader:
        names = {function.name for function in self.functions}
        return Reader(self.phase, self.tool_format and ToolCalls(self.tool_format, names, self.most_calls))

    def fit(self, generation: Generation) -> Generation:
        """The generation, as this chat's answer needs it."""
        return replace(generation, skip_special_tokens=False) if self.needs_special_tokens else generation


def prepare(body: ChatBody, prompts: Prompts) -> Chat:
    functions, choice = _callable(body), body.tool_choice
    forced = choice == "required" or isinstance(choice, NamedTool)
    format = FORMATS[prompts.format.tool_parser or "hermes"]
    if functions and not forced and not prompts.format.tool_parser:
        raise RequestError(
            "This model writes tool calls in a format that is not supported. "
            'Use tool_choice "required", or set tool_call_parser if it writes one that is.',
            param="tools",
        )
    prompt = history.render(body, prompts, format)
    phase: reasoning.Phase = "answering"
    if prompts.format.reasons:
        phase = reasoning.phase_after(prompts.tokenizer.decode(prompt[-16:], skip_special_tokens=False))

    several = body.parallel_tool_calls and not isinstance(choice, NamedTool)
    warnings: list[str] = []
    rules = schemas.structure_rules(body.structure, warnings) if body.structure else None
    if functions and (forced or rules):
        calls = constraints.call_rules(functions, format, several, prompts.markers, warnings)
        rules = constraints.either(calls, rules) if rules and not forced else calls
    used = [reasoning.CLOSE] * (phase != "answering") + [format.opening] * bool(functions and format.anywhere)
    return Chat(
        prompt=prompt,
        grammar=constraints.grammar(rules, phase, prompts.markers) if rules else None,
        phase=phase,
        tool_format=format if functions else None,
        functions=functions,
        most_calls=None if several else 1,
        needs_special_tokens=any(marker in prompts.special_markers for marker in used),
        warnings=tuple(warnings),
    )


def _callable(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if isinstance(choice, NamedTool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("none", "auto"):
        raise RequestError("tool_choice asks for a function that is not in tools.", param="tool_choice")
    return [] if choice == "none" else functions
