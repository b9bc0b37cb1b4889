"""Wraps a Jinja chat template, and finds what histories it accepts by rendering small test histories."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from app.chat import reasoning_effort, template_runner
from engine.errors import RequestError

MessageDict = dict[str, Any]  # a chat message, as templates read it

_LONGEST_CAUSE = 1000  # characters of a template's error, which may quote the whole chat


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a chat template can render without raising an error or dropping part of the history."""

    tools: bool = True
    bare_tools: bool = True  # tools with no description or parameters
    calls: Literal["object", "string"] | None = "object"  # the type of a call's arguments; None for no calls
    raw_arguments: bool = False  # Arguments that are a string are shown unchanged.
    any_id: bool = True  # If False, a call's id must be nine letters and digits.
    shows_ids: bool = False
    no_text: Literal[""] | None = ""  # the content of a message that has only tool calls
    several_calls: bool = True
    text_with_calls: bool = True  # in the same message
    text_with_past_calls: bool = True  # even after a later answer
    text_with_reasoned_calls: bool = True
    text_before_calls: bool = True  # in a separate message
    texts_around_calls: bool = True  # separate messages before and after the calls
    results: bool = True
    stray_results: bool = True  # tool results whose call is not in the history
    user_after_results: bool = True
    system: bool = True
    system_to_the_end: bool = True  # The system message is shown even if the last message is not the user's.
    # After these roles, a system message is shown in place, and is not moved to the start or dropped.
    system_after: frozenset[str] = frozenset({"system", "user", "assistant", "tool"})
    repeated: frozenset[str] = frozenset({"user", "assistant"})  # roles that may follow themselves
    empty: frozenset[str] = frozenset({"system", "user", "assistant", "tool"})
    assistant_first: bool = True
    assistant_after_system: bool = True
    no_user: bool = True
    thinking_switches: tuple[str, ...] = ()  # the variables that turn reasoning on and off
    efforts: tuple[str, ...] = ()  # the known values of `reasoning_effort`, from the lowest


class ChatTemplate:
    """A chat template with its probed capabilities, `can`. `choose` returns a cached instance."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any], with_tools: bool) -> None:
        self.source, self._special_tokens = source, special_tokens
        self.can = _Probe(self, with_tools).abilities()

    @staticmethod
    def choose(
        sources: Mapping[str, str], special_tokens: Mapping[str, Any], with_tools: bool
    ) -> "ChatTemplate":
        source = sources.get("tool_use" if with_tools else "") or sources.get("default")
        if not source:
            raise RequestError(
                "This model has no chat template. Set chat_template, or use /v1/completions.",
                param="messages",
            )
        return _probed(source, json.dumps(dict(special_tokens), default=str), with_tools)

    def render(self, messages: list[MessageDict], variables: Mapping[str, Any]) -> str:
        try:
            return template_runner.render(self.source, messages, {**self._special_tokens, **variables})
        except Exception as error:  # A template can raise anything for a history that it does not expect.
            raise RequestError(
                f"The chat template refused these messages: {str(error)[:_LONGEST_CAUSE]}", param="messages"
            ) from None


@functools.lru_cache(16)
def _probed(source: str, special_tokens: str, with_tools: bool) -> ChatTemplate:
    return ChatTemplate(source, json.loads(special_tokens), with_tools)


_ROLES = {"S": "system", "U": "user", "A": "assistant", "C": "assistant", "R": "tool"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_BARE_TOOL = {"type": "function", "function": {"name": "probe_tool"}}
_TOOL = _BARE_TOOL | {"function": {"name": "probe_tool", "description": "Probe.", "parameters": _PARAMETERS}}


class _Probe:
    """Renders test histories, spelled with a letter per message: System, User, Assistant, Calls, Result."""

    def __init__(self, template: ChatTemplate, with_tools: bool) -> None:
        self._template, self._tools = template, [_TOOL] if with_tools else None
        self._can = Capabilities()

    def abilities(self) -> Capabilities:
        shows = self._shows
        if not shows("U"):  # The template needs more than a history, so probing can learn nothing.
            return self._can
        tools = "probe_tool" in self._text("U", tools=[_TOOL])
        self._can = next(self._ways_to_call(), None) or Capabilities(calls=None)
        if self._can.calls:
            self._can = self._about_calls()
        # A template with no tool support may print the "tool" role, but its model was not trained on it.
        results = bool(self._can.calls) or (tools and shows("UAR"))
        exchange = "CR" if self._can.calls else "AR" if results else "AU"
        late = {"system": "", "user": "U", "assistant": "UA", "tool": f"U{exchange}"}
        return replace(
            self._can,
            tools=tools,
            bare_tools="probe_tool" in self._text("U", tools=[_BARE_TOOL]),
            results=results,
            stray_results=results and shows("UR", "UAR", "UARA", "SRU"),
            user_after_results=shows(f"U{exchange}U"),
            system=shows("SU", "SUAU"),
            system_to_the_end=shows("SUA", f"SU{exchange}"),
            system_after=frozenset(role for role, past in late.items() if self._shows_system_after(past)),
            repeated=frozenset(
                role for role, twice in (("user", "UU"), ("assistant", "UAAU")) if shows(twice)
            ),
            empty=frozenset(
                _ROLES[letter] for letter in "SUAR" if self._takes_empty(letter, f"U{exchange}AU")
            ),
            assistant_first=shows("AU", f"{exchange}AU"),
            assistant_after_system=shows("SAU", f"S{exchange}AU"),
            no_user=shows("S") and ("probe_tool" in self._text("S")) == ("probe_tool" in self._text("SU")),
            thinking_switches=tuple(
                name
                for name in ("enable_thinking", "thinking")
                if self._text("U", **{name: True}) != self._text("U", **{name: False})
            ),
            efforts=reasoning_effort.known_levels(
                self._template.source,
                lambda level: self._text("U", reasoning_effort=level, enable_thinking=True, thinking=True),
            ),
        )

    def _ways_to_call(self) -> Iterator[Capabilities]:
        for any_id in (True, False):
            for no_text in ("", None):
                for form in ("object", "string"):
                    self._can = Capabilities(calls=form, any_id=any_id, no_text=no_text)
                    text = self._text("UCR")
                    if self._shows("UCR") and "{'key'" not in text and '\\"key' not in text:
                        yield self._can

    def _about_calls(self) -> Capabilities:
        can, shows = self._can, self._shows
        with_text, text_before = shows("UCRCR", content="mark_text"), shows("UACR")
        if not with_text and not text_before:
            return Capabilities(calls=None)
        raw = self._history("UCR")
        raw[1]["tool_calls"][0]["function"]["arguments"] = '{"key": "cut'
        return replace(
            can,
            raw_arguments='{"key": "cut' in self._text(raw),
            shows_ids=self._text("UCR").count(self._id(2)) > 1,
            several_calls=shows("UCRR"),
            text_with_calls=with_text,
            text_with_past_calls=shows("UCRAU", content="mark_text"),
            text_with_reasoned_calls=shows("UCR", content="mark_text", thinking="Hm."),
            text_before_calls=text_before,
            texts_around_calls=not text_before or shows("UACRAU"),
        )

    def _takes_empty(self, letter: str, spelling: str) -> bool:
        spelling = "S" * (letter == "S") + spelling
        history = self._history(spelling)
        if letter in spelling:
            history[spelling.index(letter)]["content"] = ""
        return bool(self._text(history)) or not self._text(spelling)

    def _id(self, index: int) -> str:
        return f"call_{index:024}" if self._can.any_id else f"call{index:05}"

    def _history(self, spelling: str, **beside_calls: str) -> list[MessageDict]:
        history: list[MessageDict] = []
        for index, letter in enumerate(spelling):
            message: MessageDict = {"role": _ROLES[letter], "content": f"mark_{index}"}
            if letter == "R":
                message |= {"tool_call_id": self._id(index), "name": "probe_tool"}
            if letter == "C":
                results = range(index + 1, len(spelling) - len(spelling[index + 1 :].lstrip("R")))
                message |= {"content": self._can.no_text, "tool_calls": [*map(self._call, results)]}
                message |= {key: f"{text}{index}" for key, text in beside_calls.items()}
            history.append(message)
        return history

    def _call(self, index: int) -> dict[str, Any]:
        arguments = {"key": f"mark_call{index}"}
        given = json.dumps(arguments) if self._can.calls == "string" else arguments
        function = {"name": "probe_tool", "arguments": given}
        return {"id": self._id(index), "type": "function", "function": function}

    def _text(self, history: str | list[MessageDict], **variables: Any) -> str:
        """The rendered prompt, or "" if the template raises an error."""
        messages = self._history(history) if isinstance(history, str) else history
        try:
            return self._template.render(
                messages, {"tools": self._tools, "add_generation_prompt": True} | variables
            )
        except RequestError:
            return ""

    def _shows_system_after(self, past: str) -> bool:
        spellings = (f"S{past}SU", f"{past}SU", f"S{past}SAU", f"S{past}S" + "U" * (not past))
        return all(map(self._keeps_order, spellings))

    def _keeps_order(self, spelling: str) -> bool:
        """True if the template shows each system message after all that comes before it in the history."""
        history = self._history(spelling)
        text = self._text(history)
        places = [text.find(message["content"] or "") for message in history]
        late = [at for at, letter in enumerate(spelling) if letter == "S"]
        return self._shows(spelling) and all(places[at] == max(places[: at + 1]) for at in late)

    def _shows(self, *spellings: str, **beside_calls: str) -> bool:
        """Whether the template renders each history without dropping any message's text."""
        for spelling in spellings:
            history = self._history(spelling, **beside_calls)
            text = self._text(history)
            if not all(mark in text for mark in re.findall(r"mark_\w+", str(history))):
                return False
        return True
