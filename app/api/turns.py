"""Puts a history's roles in an order that its template takes."""

import itertools
from collections.abc import Iterator

from app.api.template import Abilities, Turn


def fit(messages: list[Turn], can: Abilities, has_user: bool) -> list[Turn]:
    """Results that were turned into a user's text do not count for `has_user`."""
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


def only_speaks(message: Turn) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _systems_placed(messages: list[Turn], can: Abilities) -> list[Turn]:
    """A system message that the template cannot show in its place becomes part of the message before it.

    It is never moved to the start, which would make the model read the whole history again. Nor does it
    become a user's message after a tool's result, since templates drop the reasoning before such a message.
    """
    placed: list[tuple[Turn, list[str]]] = []  # Each message has the texts that have joined it.
    for message in messages:
        before = placed[-1][0]["role"] if placed else None
        if message["role"] != "system" or before is None or before in can.system_after:
            placed.append((message, []))
        elif before == "system":
            placed[-1][1].append(message["content"])
        elif (
            reminder := message["content"] and f"<system-reminder>\n{message['content']}\n</system-reminder>"
        ):
            if before == "assistant":
                placed.append(({"role": "user", "content": ""}, []))
            placed[-1][1].append(reminder)
    return [each | {"content": joined(each["content"], *texts)} if texts else each for each, texts in placed]


def _answered(messages: list[Turn], can: Abilities) -> list[Turn]:
    """For templates that want exactly one answer between two of the user's messages, calls aside."""
    turns: list[Turn | None] = []
    spoken: list[int] = []  # where the answers since the user's last message are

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
        if only_speaks(message):
            spoken.append(len(turns))
        turns.append(message)
    gather()
    return [turn for turn in turns if turn]


def _merged(messages: list[Turn], can: Abilities) -> Iterator[Turn]:
    for role, group in itertools.groupby(messages, lambda each: "tool_calls" not in each and each["role"]):
        if role in {"user", "assistant"} - can.repeated:
            run = list(group)
            yield run[-1] | {"content": joined(*(message["content"] for message in run))}
        else:
            yield from group
