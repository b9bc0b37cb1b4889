"""Builds the grammar of a whole output (reasoning, then tool calls or a structured answer) for llguidance."""

from collections.abc import Mapping, Sequence

from app.grammar.lark_builder import ANY, LarkBuilder, either, matching, without
from app.grammar.schema_rules import Rules, check_schema_size, check_size
from app.parsers.reasoning_formats import HARMONY, Phase, ReasoningFormat
from app.parsers.tools import ToolFormat
from app.protocol.chat_messages import Function
from engine.errors import RequestError
from engine.grammar.matcher import with_request_tag

_LIKE_A_CALL = r'\s*(<\|python_tag\|>|\{\s*"(name|parameters|arguments|type)")(?s:.*)'


class OutputGrammarBuilder:
    """Builds one request's Lark grammar. `markers` maps the tokenizer's added tokens to their ids.

    `answer` and `calls` return Lark expressions, which `after_thinking` makes into a grammar.
    """

    def __init__(
        self, thinking: ReasoningFormat | None, phase: Phase, markers: Mapping[str, int], warnings: list[str]
    ) -> None:
        self._thinking, self._phase, self._lark = thinking, phase, LarkBuilder(markers, warnings)

    def answer(self, rules: Rules) -> str:
        self._lark.rules += rules
        headers = self._thinking.before_answer if self._thinking and self._phase != "answering" else ()
        return f"{either(map(self._lark.text, headers))} answer"

    def calls(
        self, functions: Sequence[Function], format: ToolFormat, several: bool, ends: Sequence[str]
    ) -> str:
        lark = self._lark
        prelude = either(map(lark.text, format.preludes))
        opening = lark.text("".join(format.openings[:1]) + format.lead)
        return f"{prelude} {opening} {self._calls(functions, format, several, True)} {self._ending(ends)}"

    def after_thinking(self, *replies: str) -> str:
        """The grammar for one of `replies`, after any reasoning, which is left unconstrained."""
        lark, thinking, thought = self._lark, self._thinking, ""
        if thinking and self._phase != "answering":
            thought = lark.through(thinking.closing) + " " + (lark.text(thinking.after) or r'"\n"~0..2')
            if self._phase == "undecided":
                thought = rf'("\n"? {lark.text(thinking.opening)} {thought})?'
        return self._grammar(f"{thought} {either(replies)}")

    def text_or_calls(
        self, functions: Sequence[Function], format: ToolFormat, several: bool, ends: Sequence[str]
    ) -> str:
        """The grammar for strict tools with tool_choice "auto": free text, where any call must be valid."""
        lark, ending = self._lark, self._ending(ends)
        if format.is_harmony:
            return self._harmony_messages(functions, format, ending)
        if not format.openings:
            prelude = either(map(lark.text, format.preludes))
            calls = f"{prelude} {self._calls(functions, format, several, False)}"
            text = lark.terminal(f"{ANY} & ~{matching(_LIKE_A_CALL)}")
            return self.after_thinking(f"{calls} {ending}", f"{text} {ending}")
        repeats = several and format.openings[0] in format.between  # Each call then has its own opening.
        calls = self._calls(functions, format, several and not repeats, False)
        first, *others = map(lark.through, format.openings)
        opened = f"{either([f'{first} {lark.text(format.lead)}', *others])} {calls}"
        text, tokens = lark.terminal(ANY), lark.tokens_in(self._thinking.markup if self._thinking else "")
        marked = f"({text} {either(map(lark.text, tokens))})*" if tokens else ""
        if several and format.between:
            return self._grammar(f"({marked} {opened})* {marked} {text} {ending}")
        return self._grammar(f"{marked} ({opened} | {text}) {ending}")

    def _harmony_messages(self, functions: Sequence[Function], format: ToolFormat, ending: str) -> str:
        """The grammar for gpt-oss: free-text messages, where only a valid call's header has a recipient."""
        lark, text = self._lark, without(["<|message|>", "<|end|>"])
        headers = [f"<|channel|>{channel}<|message|>" for channel in ("analysis", "commentary")]
        header = lark.rule(either(map(lark.text, [*headers, *HARMONY.before_answer])))
        ended, last = lark.closed(text, HARMONY.closing + HARMONY.after), lark.terminal(text)
        opening = f"{either(map(lark.text, format.preludes))} {lark.text(format.openings[0])}"
        call = f"{opening} {self._calls(functions, format, False, False)}"
        messages = f"({header} {ended})* ({header} {last} | {call})"
        if self._thinking and self._phase != "undecided":  # The prompt ends within a message, or after one.
            messages = f"(({ended} | {lark.text(HARMONY.after)}) {messages} | {last})"
        return self._grammar(f"{messages} {ending}")

    def _calls(self, functions: Sequence[Function], format: ToolFormat, several: bool, forced: bool) -> str:
        """The calls after the format's `lead`. Unless they are `forced`, only strict schemas are enforced."""
        lark, choices = self._lark, []
        for function in functions:
            lark.strict = bool(function.strict)
            schema = (function.parameters or {"additionalProperties": False}) if forced or lark.strict else {}
            try:
                check_schema_size(schema)
                choices.append(format.rule(function.name, {"type": "object"} | schema, lark))
            except RecursionError:
                raise RequestError("The schema is nested too deeply.", param="tools") from None
        call = lark.rule(either(choices))
        more = f"({lark.text(format.between)} {call})*" if several and format.between else ""
        return f"{call} {more} {lark.text(format.after)}"

    def _ending(self, ends: Sequence[str]) -> str:
        return either(["", *map(self._lark.text, ends)])

    def _grammar(self, start: str) -> str:
        text = "\n".join([f"start: {start.strip()}", *self._lark.rules])
        check_size(len(text.encode()))
        return with_request_tag(text)


def grammar(rules: Rules) -> str:
    """The grammar for an output with no reasoning and no tool calls, as in /v1/completions."""
    constraint = OutputGrammarBuilder(None, "answering", {}, [])
    return constraint.after_thinking(constraint.answer(rules))
