"""Maps a request's `reasoning_effort` to the levels that the model's chat template knows."""

from collections.abc import Callable, Sequence
from typing import Any

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_USUAL_LEVELS = ("low", "medium", "high")
_NO_LEVEL = "probe_effort"


def known_levels(source: str, render: Callable[[str], str]) -> tuple[str, ...]:
    """Finds a template's levels. `render` returns the prompt for an effort, or "" if the template raises.

    Given a level that it does not know, a template raises, uses its default, or shows the word to the model.
    """
    prompts, unknown = {level: render(level) for level in LEVELS}, render(_NO_LEVEL)
    if set(prompts.values()) == {unknown}:
        return ()
    repeats_any_word = _NO_LEVEL in unknown.lower()

    def has(level: str) -> bool:
        if f'"{level}"' in source or f"'{level}'" in source:
            return True
        return level in _USUAL_LEVELS if repeats_any_word else prompts[level] != unknown

    return tuple(level for level in LEVELS if prompts[level] and has(level))


def variables(
    effort: str | None, levels: Sequence[str], thinking_switches: Sequence[str], warnings: list[str]
) -> dict[str, Any]:
    """Returns the template variables for an effort. A word that is not in `LEVELS` is passed on unchanged."""
    if effort is None:
        return {}
    if effort == "none" and thinking_switches:
        off = dict.fromkeys(thinking_switches, False)
        return off | ({"reasoning_effort": effort} if effort in levels else {})
    if effort in levels or effort not in LEVELS:
        return {"reasoning_effort": effort}
    # Only "none" may turn reasoning off. Of two equally near levels, the higher is chosen.
    thinking = [level for level in reversed(levels) if level != "none"]
    if not thinking:
        if effort != "none":
            warnings.append(f"The effort {effort!r} was ignored, since this model has no levels of effort.")
        return {}
    nearest = min(thinking, key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))
    warnings.append(f"This model has no effort {effort!r}, so it got the nearest that it has, {nearest!r}.")
    return {"reasoning_effort": nearest}
