"""The tool call formats that put each argument between tags, such as Qwen's XML and GLM."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from regex import escape

from app.grammar.lark_builder import LarkBuilder, either, without
from app.grammar.schema_rewriting import has_overlapping_one_of
from app.parsers.stream_cursor import Parsing, StreamCursor, markers_of
from app.parsers.tools import parameter_schema
from app.parsers.tools.lenient_json import Emit, escaped
from app.parsers.tools.parameter_schema import Schema
from app.parsers.tools.tagged_values import TaggedValue
from app.parsers.tools.tool_format import EXAMPLE_CALL, CallSink, ToolFormat, any_of

_WORDS = {"boolean": (True, False), "null": (None,)}


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(ToolFormat):
    """A format with tagged arguments, which are converted to JSON as they stream, typed by their schema."""

    head: str  # the text before the arguments, with NAME for the function's name
    before_key: str
    before_value: str
    after_value: str
    tail: str
    head_pattern: str  # It captures the function's name.
    key_pattern: str  # It spans from one value's closing tag to the next value, and captures the key.
    tail_pattern: str  # It matches the end of the call, after the last value's closing tag.
    remnant_pattern: str = ""  # It matches a damaged key after an inline value's closing tag.

    def body(self, name: str, arguments: Any) -> str:
        written = [
            f"{self.before_key}{key}{self.before_value}{_text(value)}{self.after_value}"
            for key, value in (arguments if isinstance(arguments, dict) else {"arguments": arguments}).items()
        ]
        return "".join([self.head.replace("NAME", name), *written, self.tail])

    def rule(self, name: str, schema: Schema, lark: LarkBuilder) -> str:
        lark.unenforced(["oneOf"] * has_overlapping_one_of(schema))
        objects = [each for each in parameter_schema.branches(schema, schema) if each["type"] == "object"]
        arguments = either(self._arguments(each, schema, lark) for each in objects)
        return f"{lark.text(self.head.replace('NAME', name))} {arguments} {lark.text(self.tail)}"

    def parse(self, cursor: StreamCursor, calls: CallSink) -> Parsing[bool]:
        head = yield from cursor.take(self.head_pattern)
        if not head or (name := head[1].strip()) not in calls.parameters:
            return False
        ((key, value),) = EXAMPLE_CALL[1].items()
        example = escape(self.before_key + key + self.before_value + value)
        if (yield from cursor.sees(rf"\s*{example}")):
            return False
        # A name at the very end of the text may be the prefix of another function's name.
        is_whole = head[0] != head[1] or not (yield from cursor.sees(r"\Z"))
        if not (is_whole and (yield from self._goes_on(cursor))):
            return False
        calls.call(name)
        calls.arguments("{")
        end = yield from self._parse_arguments(cursor, calls.parameters[name], calls.arguments)
        yield from self.finish(cursor, calls, end)
        return True

    def _goes_on(self, cursor: StreamCursor) -> Parsing[bool]:
        """Whether a key or the end of the call follows, even one that the end of the text cuts short."""
        pattern = f"{self.key_pattern}|{self.tail_pattern}"
        return (yield from cursor.sees(pattern)) or (yield from cursor.ends_within(pattern))

    def _parse_arguments(self, cursor: StreamCursor, schema: Schema, emit: Emit) -> Parsing[str | None]:
        """Emits the arguments as JSON, but for its end, which it returns. None means they are malformed."""
        declared, texts = parameter_schema.declared(schema), dict[str, str]()
        held = comma = ""

        def may_follow(key: str) -> bool:
            return key not in texts and (key in declared or not declared)

        while tag := (yield from cursor.take(self.key_pattern)):
            key, inline = tag[1], not tag[0].endswith("\n")
            earlier, texts[key] = texts.get(key), ""
            sink = emit if earlier is None else lambda _: None
            value = TaggedValue(
                f'{held}{comma}"{escaped(key)}": ', parameter_schema.allowed(key, schema), sink
            )
            whole = yield from self._parse_value(cursor, value.add, may_follow, inline)
            if not whole or (end := value.close()) is None:
                return None
            texts[key] = value.text
            if earlier not in (None, value.text):  # A repeated argument is harmless only if it is the same.
                return None
            if earlier is None and not value.is_left_out:
                held, comma = end, ", "
        return held + "}" if (yield from cursor.sees(self.tail_pattern)) else None

    def _parse_value(
        self, cursor: StreamCursor, emit: Emit, may_follow: Callable[[str], bool], inline: bool
    ) -> Parsing[bool]:
        """Parses to the value's closing tag, or to the next key if that is missing. False means a bad value.

        Values have no escapes, so a tag inside one may be plain text: a file may even quote a whole call.
        `inline` means that the value began on the line of its key.
        """
        closer, opener = self.after_value.strip(), self.before_key[:-1]
        layout = "\n" if "\n" in self.after_value else ""
        closers = (closer, self.after_value.rstrip())
        tails = (self.closing, self.tail, layout + self.tail)
        markers = markers_of(*closers, opener, layout + opener, *tails, *self.openings)
        quoted_keys, quotes_call, mentions_tag, first = 0, False, False, cursor.at
        while marker := (yield from cursor.until(markers, emit)):
            start, end = cursor.at - len(marker), cursor.at
            starts_line = marker.startswith("\n") or start == first
            if marker in closers and quoted_keys:
                quoted_keys -= 1
            elif marker in closers:
                if (yield from self._goes_on(cursor)):
                    return True
                is_markup = (yield from cursor.sees(self.remnant_pattern)) if inline else starts_line
                if is_markup and not mentions_tag:
                    return False
            elif marker in self.openings:
                quotes_call = True
            elif marker in tails:
                if not quotes_call and (yield from cursor.sees(rf"\s*{any_of(self.openings)}")):
                    cursor.at = start
                    return False
                quotes_call = False
            else:
                cursor.at = start
                tag = yield from cursor.take(self.key_pattern)
                ends_line = tag is not None and tag[0].endswith("\n")
                is_markup = inline or (starts_line and ends_line)
                if tag and is_markup and may_follow(tag[1]) and not (quotes_call or quoted_keys):
                    # After a blank line, there is no telling whether the value ends with a line break.
                    cursor.at, after_blank = start, start > first and cursor.text[start - 1] == "\n"
                    return not (after_blank and self.after_value.startswith("\n"))
                quoted_keys += tag is not None and (inline or starts_line or ends_line)
                cursor.at, mentions_tag = end, True
            emit(marker)
        return False

    def _arguments(self, schema: Schema, root: Schema, lark: LarkBuilder) -> str:
        lark.unenforced(parameter_schema.json_only_keywords(schema))
        members, others = parameter_schema.members(schema), schema.get("additionalProperties")
        if not members and others is not False:
            key = lark.closed(r"/[^<>\n]+/", self.before_value)
            return f"({lark.text(self.before_key)} {key} {self._value(others, root, lark)})*"
        return " ".join(
            f"({lark.text(self.before_key + key + self.before_value)} {self._value(value, root, lark)})"
            + "?" * (not required)
            for key, value, required in members
        )

    def _value(self, schema: Any, root: Schema, lark: LarkBuilder) -> str:
        choices, free = [], without([self.after_value.strip(), self.before_key, self.closing + self.between])
        for branch in parameter_schema.branches(schema, root):
            if values := [branch["const"]] if "const" in branch else _WORDS.get(branch["type"]):
                words = [word for value in values for word in _spellings(value)]
                choices += [lark.text(word + self.after_value) for word in words]
            elif branch["type"] == "string":
                lark.unenforced(parameter_schema.json_only_keywords(branch))
                text = f"{parameter_schema.string_terminal(branch)} & {free}"
                choices.append(lark.closed(text, self.after_value))
                if branch.keys().isdisjoint({"pattern", "minLength", "maxLength"}) and not lark.strict:
                    return choices[-1]  # Free text already covers every other branch.
            else:
                value = lark.json(parameter_schema.standing_alone(branch, root))
                choices.append(f"{value} {lark.text(self.after_value)}")
        return lark.rule(either(choices))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spellings(value: Any) -> list[str]:
    """The ways in which a model may write a constant. Qwen3.5's template writes Python's True and None."""
    return [_text(value), str(value)] if value is None or isinstance(value, bool) else [_text(value)]
