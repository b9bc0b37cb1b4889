"""Merges, moves and inserts messages until a history's roles are in an order that the template accepts."""

import itertools
from collections.abc import Iterator

from app.chat.chat_template import Capabilities, MessageDict


def fit(messages: list[MessageDict], can: Capabilities, has_user: bool) -> list[MessageDict]:
    """`has_user` says whether the client sent a user message. Results shown as user text do not count."""
    messages = _systems_placed(messages, can)
    start = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    opens_otherwise = start < len(messages) and messages[start]["role"] != "user"
    any_opening = can.assistant_first or (start and can.assistant_after_system)
    if (opens_otherwise and not any_opening) or not (has_user or can.no_user):
        messages.insert(start, {"role": "user", "content": ""})
    if start and not (can.system and (can.system_to_the_end or messages[-1]["role"] == "user")):
        instructions = [message["content"] for message in messages[:start]]
        del messages[:start]
        if messages and messages[0]["role"] == "user":
            instructions.append(messages.pop(0)["content"])
        messages.insert(0, {"role": "user", "content": joined(*instructions)})
    messages = list(_merged(_answered(messages, can), can))
    return [
        message | {"content": " "}
        if not (message["content"] or "tool_calls" in message or message["role"] in can.empty)
        else message
        for message in messages
    ]


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def is_plain_answer(message: MessageDict) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _systems_placed(messages: list[MessageDict], can: Capabilities) -> list[MessageDict]:
    """Appends a system message that the template cannot show in place to the message before it.

    Moving it to the start would invalidate the cached prefix. Nor does it become a user message after a tool
    result, since templates drop the reasoning that precedes a user message.
    """
    placed: list[tuple[MessageDict, list[str]]] = []  # Each message is paired with the texts to append to it.
    for message in messages:
        before = placed[-1][0]["role"] if placed else None
        if message["role"] != "system" or before is None or before in can.system_after:
            placed.append((message, []))
        elif before == "system":
            placed[-1][1].append(message["content"])
        elif message["content"]:
            if before == "assistant":
                placed.append(({"role": "user", "content": ""}, []))
            placed[-1][1].append(f"<system-reminder>\n{message['content']}\n</system-reminder>")
    return [each | {"content": joined(each["content"], *texts)} if texts else each for each, texts in placed]


def _answered(messages: list[MessageDict], can: Capabilities) -> list[MessageDict]:
    """Adapts to templates that need exactly one assistant text between two user messages, calls aside."""
    turns: list[MessageDict | None] = []
    spoken: list[int] = []  # the indices of the assistant's texts since the last user message

    def gather() -> None:
        if len(spoken) > 1 and not can.texts_around_calls:
            answers = [answer for at in spoken if (answer := turns[at])]
            for at in spoken:
                turns[at] = None
            turns[spoken[-1]] = answers[-1] | {"content": joined(*(each["content"] for each in answers))}
        spoken.clear()

    for before, message in itertools.pairwise([{"role": None}, *messages]):
        if message["role"] == "user":
            if (before["role"] == "tool" or "tool_calls" in before) and not can.user_after_results:
                spoken.append(len(turns))
                turns.append({"role": "assistant", "content": ""})
            gather()
        if is_plain_answer(message):
            spoken.append(len(turns))
        turns.append(message)
    gather()
    return [turn for turn in turns if turn]


def _merged(messages: list[MessageDict], can: Capabilities) -> Iterator[MessageDict]:
    for role, group in itertools.groupby(messages, lambda each: "tool_calls" not in each and each["role"]):
        if role in {"user", "assistant"} - can.repeated:
            run = list(group)
            yield run[-1] | {"content": joined(*(message["content"] for message in run))}
        else:
            yield from group
