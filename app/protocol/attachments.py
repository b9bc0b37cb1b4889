"""Images, files and the other parts of a message that are not text.

A client sends its whole history with every request, so refusing such a part would end the conversation for
good. The prompt has a note in the part's place.
"""

from collections.abc import Iterable, Iterator

from pydantic import Field

from app.protocol.body import Body
from engine.errors import RequestError

_NOUNS = {"image": "An image", "audio": "A sound", "video": "A video", "file": "A file", "document": "A file"}
_MOST_WARNINGS = 32


class Attachment(Body):
    type: str = Field(max_length=100)

    @property
    def text(self) -> str:
        noun = next((_NOUNS[word] for word in self.type.split("_") if word in _NOUNS), "Something")
        return f"[{noun} was left out here, because you can read only text.]"


def attachment_warnings(contents: Iterable[object]) -> Iterator[str]:
    """Names each type of attachment once. An item of `contents` is a message's text or its list of parts."""
    parts = (part for content in contents if isinstance(content, list) for part in content)
    kinds = dict.fromkeys(part.type for part in parts if isinstance(part, Attachment))
    for kind in list(kinds)[:_MOST_WARNINGS]:
        yield f"Content of the type {kind!r} was replaced by a note, since this server reads only text."


def refuse_attachments(content: object, place: str) -> None:
    """Checks the last message of a chat without tools, where a person is asking about the attachment."""
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, Attachment):
            param = f"{place}.{index}"
            raise RequestError(
                f"{param}: the type {part.type!r} is not supported: this server reads only text", param=param
            )
