"""The benchmark's built-in prompts, and the selection of prompts by category."""

from collections.abc import Sequence
from itertools import zip_longest

from app.files.prompt import Prompt
from engine.errors import ConfigError

_NOTICE = (
    "The town library will close for six weeks from the first of March while its roof is replaced. Books "
    "that fall due in that time can be returned at the post office, and no fines will be charged. The "
    "children's reading hour moves to the school hall on Saturdays. The council expects the work to cost "
    "less than planned, and will spend what is left on longer opening hours in the summer."
)
BUILT_IN = [
    Prompt("conversation", "Write a short note to a neighbour, asking them to water my plants next week."),
    Prompt("conversation", "I have an hour, some rice and two eggs. What should I cook, and how?"),
    Prompt("code", "Write a Python function that merges two sorted lists, with a docstring."),
    Prompt("code", "Write a SQL query that lists the five customers with the most orders, and explain it."),
    Prompt(
        "math_reasoning", "A tank holds 240 litres and loses 15 litres an hour. When is it a quarter full?"
    ),
    Prompt(
        "math_reasoning",
        "Pens cost 3 dollars and pads cost 5. What do 7 pens and 4 pads cost? Show the steps.",
    ),
    Prompt("qa", "Why does the sea have tides?"),
    Prompt("qa", "What is the difference between a virus and a bacterium?"),
    Prompt("summarization", f"Summarize this notice: {_NOTICE}"),
    Prompt("rag", f"{_NOTICE}\n\nGoing by this notice, what changes for people who use the library?"),
    Prompt(
        "translation",
        "Translate German to English: Der Zug fährt heute später ab, weil es in der Nacht geschneit hat.",
    ),
    Prompt(
        "translation",
        "Translate French to English: Nous avons visité le marché avant de rentrer à la maison pour dîner.",
    ),
]


def select(prompts: Sequence[Prompt], count: int | None, skip: int = 0) -> list[Prompt]:
    """Takes a prompt from each category in turn, so that any `count` covers the categories evenly."""
    categories: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        categories.setdefault(prompt.category, []).append(prompt)
    turns = zip_longest(*(own[skip:] for own in categories.values()))
    if not (chosen := [prompt for turn in turns for prompt in turn if prompt][:count]):
        raise ConfigError(f"No prompt is left after skipping {skip} of each category.")
    return chosen
