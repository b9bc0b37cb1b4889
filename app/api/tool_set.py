"""Tracks the tools of a Responses or Messages conversation, which may add and remove tools as it goes."""

import json
from collections.abc import Iterable

from app.api.rendering import Json


class ToolSet:
    """Keeps the tool list at the prompt's start fixed, so that the cached prefix survives changes of tools.

    `define`, `add` and `remove` return the text that tells the model of the change, at that place in the
    history.
    """

    def __init__(self, listed: Iterable[Json], deferred: Iterable[Json] = ()) -> None:
        """Both hold chat function definitions. The model does not see a deferred one until it is added."""
        self._all = [dict(function) for function in listed]
        self._described = {function["name"] for function in self._all}
        self._all += [function | {"listed": False} for function in deferred]
        self._current = {function["name"]: function for function in self._all}

    @property
    def names(self) -> list[str]:
        """The names of the functions that can be called now."""
        return [name for name, function in self._current.items() if not function.get("withdrawn")]

    @property
    def known_names(self) -> list[str]:
        return list(self._current)

    def define(self, function: Json) -> str:
        name = function["name"]
        self.remove(name)
        self._described.discard(name)
        self._current[name] = function | {"listed": False}
        self._all.append(self._current[name])
        return self.add(name)

    def add(self, name: str) -> str:
        if name not in self._current:
            return f"The function {name} is not available."
        function = self._current[name]
        function["withdrawn"] = False
        if name in self._described:
            return f"You can call the function {name}."
        self._described.add(name)
        shown = {key: function[key] for key in ("name", "description", "parameters") if function.get(key)}
        return f"You can now call this function too:\n{json.dumps(shown, ensure_ascii=False)}"

    def remove(self, name: str) -> str:
        if name in self._current:
            self._current[name]["withdrawn"] = True
        return f"You can no longer call the function {name}."

    def for_chat(self) -> list[Json]:
        kept = (each for each in self._all if each.get("listed", True) or not each.get("withdrawn"))
        return [{"function": function} for function in kept]
