"""Reading calls takes work in proportion to the answer, however odd that is."""

import pytest

from app.parsers import stream_cursor
from app.parsers.tools import PARSERS
from tests.support.chats import Chats, read

PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
FORMATS = list({formats[0]: name for name, formats in PARSERS.items()}.values())


@pytest.fixture
def scanned(monkeypatch):
    """The characters that the cursor has passed, again or not, and those that it has shown to patterns."""
    counts, emit, compiled = [], stream_cursor.StreamCursor._emit, stream_cursor._compiled

    class Pattern:
        def __init__(self, pattern):
            self._pattern, self.match = compiled(pattern), compiled(pattern).match

        def fullmatch(self, text, at, partial):
            match = self._pattern.fullmatch(text, at, partial=partial)
            counts.append(len(match[0]) if match else 0)
            return match

    def counting(self, end, to):
        counts.append(end - self.at)
        emit(self, end, to)

    monkeypatch.setattr(stream_cursor.StreamCursor, "_emit", counting)
    monkeypatch.setattr(stream_cursor, "_compiled", Pattern)
    monkeypatch.setattr(stream_cursor, "_LONGEST_MATCH", 128)
    return counts


@pytest.mark.parametrize("format", FORMATS)
def test_twice_the_answer_is_about_twice_the_work(format, scanned):
    chat = Chats(PLAIN, tool_call_parser=format).prepare(tools=[{"function": {"name": "f"}}])
    call, opening = (
        chat.parser_config.format.write("f", {"key": "@"}),
        "".join(chat.parser_config.format.openings[:1]),
    )
    unfinished = call.partition("@")[0]
    for start, repeated in [
        ("", unfinished),
        ("", opening + '{\\"'),
        ("", opening),
        (opening, " "),
        (call, "\n"),
        (unfinished, "[{"),
        (call.partition("key")[0], "k"),
    ]:
        work = []
        for length in (2000, 4000):
            scanned.clear()
            read(chat, start + repeated * (length // max(1, len(repeated))) + ".", 16)
            work.append(sum(scanned))
        assert work[1] <= 2.5 * work[0], (start, repeated)


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_is_read_after_many_false_starts_and_before_much_space(format):
    chat = Chats(PLAIN, tool_call_parser=format).prepare(tools=[{"function": {"name": "f"}}])
    false_starts = "".join(f"{opening}<?\n" for opening in chat.parser_config.format.openings[:1]) * 100
    false_starts += "<|end|><|start|>assistant" * chat.parser_config.format.is_harmony
    answer = false_starts + chat.parser_config.format.write("f", {"key": "x" * 9000}) + " " * 9000 + "."
    whole = read(chat, answer, len(answer))
    assert whole[2] == [("f", '{"key": "' + "x" * 9000 + '"}')]
    assert read(chat, answer, 50) == whole
