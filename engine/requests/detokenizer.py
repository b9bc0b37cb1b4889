"""Incremental detokenisation and stop strings. Both hold back text that later tokens may still change."""

from collections.abc import Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT_LENGTHS = (4, 5, 6, 7)  # tokens; one of these lengths starts at a character boundary
_LONGEST_WAIT = 32  # tokens; bytes that have not formed a character by then never will
_LONGEST_SILENCE = 256  # the most special tokens at a prompt's end to look past for context


class Detokenizer:
    """Decodes one token at a time, in a short window, since a token's text depends on its neighbours."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._window, self._context, self._given = list[int](), 0, 0
        # SentencePiece drops the space at the start of a text, so the context must have some text.
        end, step = len(prompt), _CONTEXT_LENGTHS[0]
        while end > max(step, len(prompt) - _LONGEST_SILENCE) and not self._text(prompt[end - step : end]):
            end -= step
        for length in _CONTEXT_LENGTHS:
            self._restart(list(prompt[max(0, end - length) : end]))
            if not self._text(self._window).startswith(_INCOMPLETE):
                break

    def add(self, token: int) -> str:
        """Returns the characters that this token completes."""
        self._window.append(token)
        text = self._text(self._window)
        overdue = len(self._window) - self._context > _LONGEST_WAIT
        complete = text if overdue else text.rstrip(_INCOMPLETE)
        new = complete[self._given :]
        self._given += len(new)
        if overdue or (new and complete == text):
            self._restart(self._window[self._context :])
        return new

    def add_all(self, tokens: Sequence[int]) -> str:
        """As `add` for each token. If all of them are whole characters, that takes only two decodes."""
        if len(tokens) > 1 and len(self._window) == self._context:
            text, last = self._text([*self._window, *tokens]), self._text(tokens[-1:])
            if last and _INCOMPLETE not in text and _INCOMPLETE not in last and len(text) > self._given:
                new, self._given = text[self._given :], len(last)
                self._window, self._context = [tokens[-1]], 1
                return new
        return "".join(map(self.add, tokens))

    def _restart(self, context: list[int]) -> None:
        self._window, self._context = context, len(context)
        self._given = len(self._text(self._window))

    def _text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special))


class StopStrings:
    """Finds stop strings in streamed text, and holds back a suffix that may be the start of one.

    Stop strings do not apply between the `thinking` markers. Reasoning can open only at the text's start.
    """

    def __init__(self, stops: Sequence[str], include: bool, thinking: tuple[str, str] | None = None) -> None:
        self._stops, self._include = stops, include
        self._opening, self._closing = thinking or ("", "")  # Each is emptied once it can no longer occur.
        self._seen = ""  # recent text, which may hold the start of the next marker
        self.held = ""
        self.found: str | None = None

    def add(self, text: str, watched: bool = True, last: bool = False) -> str:
        """Returns the text that is safe to send. `watched` is False until `min_tokens` is reached."""
        answered = self._past_thinking(text, last)
        text, self.held = self.held + text, ""
        if not watched:
            return text
        if self._opening:
            self.held = text
            return ""
        if answered is None:
            return self._search(text)
        answer_at = len(text) - answered
        return text[:answer_at] + self._search(text[answer_at:])

    def _past_thinking(self, text: str, last: bool) -> int | None:
        """Returns how many characters of `text` follow the reasoning, or None if it holds no reasoning."""
        if not self._closing:
            return None
        seen = self._seen + text
        if self._opening:
            self._seen = seen = seen.lstrip()
            if not seen.startswith(self._opening):
                if last or not self._opening.startswith(seen):
                    self._opening = self._closing = ""
                return None
            seen, self._opening = seen.removeprefix(self._opening), ""
        _, closed, answer = seen.partition(self._closing)
        self._seen = seen[-len(self._closing) :]
        if closed:
            self._closing = ""
        return len(answer)

    def _search(self, text: str) -> str:
        matches = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            at, self.found = min(matches)
            return text[: at + len(self.found) * self._include]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self.held = text[:start], text[start:]
                break
        return text
