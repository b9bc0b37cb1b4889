"""The progress messages that `outrider serve` prints while it starts."""

import re
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import click

_REMINDER_SECONDS = 15.0
_PATIENCE_SECONDS = 3.0  # Even a request that fits is pending in Ray for a moment.
# For each deployment, in start order: the message while it starts, and the message once it is ready.
_STAGES = {
    "Target": ("loading the target", "The target is loaded"),
    "Draft": ("loading the proposers", "The proposers are ready"),
    "Router": ("timing the passes", "The passes are timed"),
}
_SERVES_OWN = re.compile(r"ServeController|ProxyActor|build_serve_application")
_ROUTINE = re.compile(
    r"(DEBUG|INFO) \d{4}-\d\d-\d\d |.* -- Failed to get queue length"
    r"|.*\b(Deprecation|Future)Warning: |\s+warnings\.warn\("
)


def say(message: str) -> None:
    with suppress(OSError):  # A closed stderr must not abort a shutdown.
        click.echo(message, err=True)


def worth_showing(applications: Collection[str], source: str, line: str) -> bool:
    """Whether to print a log line. Lines of Serve and of other applications stay in Ray's log files."""
    if (replica := re.match(r"ServeReplica:(.*):", source)) and replica[1] not in applications:
        return False
    return not (_SERVES_OWN.search(source) or _ROUTINE.match(line))


def shortage(
    requests: Sequence[Mapping[str, float]], free: Mapping[str, float], total: Mapping[str, float]
) -> str:
    """Describes the resources that pending workers are waiting for, or returns "" if none is pending."""
    needed = Counter[str]()
    for request in requests:
        needed.update(request)
    lacking = [
        f"{amount:g} {name} (the cluster has {total.get(name, 0):g}, of which {free.get(name, 0):g} free)"
        for name, amount in sorted(needed.items())
        if amount > free.get(name, 0)
    ]
    together = ", ".join(f"{amount:g} {name}" for name, amount in sorted(needed.items()))
    return " and ".join(lacking) or (together and f"nodes with room for {together}")


class StartupProgress:
    """Prints each stage of an application's start once, and a reminder while a stage lasts."""

    def __init__(self, label: str = "") -> None:
        self._label, self._doing, self._done = label, "", set[str]()
        self._began = self._said = self._supplied = time.monotonic()

    def update(self, ready: Mapping[str, bool], lacking: str) -> None:
        """`ready` is keyed by deployment, and is empty until Serve has built the application."""
        now = time.monotonic()
        stages = [name for name in _STAGES if name in ready]
        for name in stages:
            if ready[name] and name not in self._done:
                self._done.add(name)
                self._say(f"{_STAGES[name][1]} ({now - self._began:.0f} s).")
        left = [name for name in stages if name not in self._done]
        loading = [name for name in left if name != "Router"]  # Routers wait for the target and the drafts.
        doing = " and ".join(_STAGES[name][0] for name in loading or left)
        doing = doing or ("starting the replicas" if ready else "building the application")
        if not (lacking and loading):
            self._supplied = now
        elif now - self._supplied >= _PATIENCE_SECONDS:
            doing = f"waiting for {lacking}"
        if not left and ready and all(ready.values()):
            return
        if doing not in self._doing:
            self._say(f"{doing[0].upper()}{doing[1:]}.")
        elif now - self._said >= _REMINDER_SECONDS:
            self._say(f"Still {doing} ({now - self._began:.0f} s).")
        self._doing = doing

    def _say(self, message: str) -> None:
        self._said = time.monotonic()
        say(self._label + message)
