"""Long polling between deployments: the caller keeps a call open, which returns at the next change."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

from deployments import serve_internals
from engine.logs import logger

_POLL_SECONDS = 20


class PolledVersion:
    """A random name for the current state of a deployment, which callers can wait to see change."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._changed = asyncio.Event()

    def advance(self) -> None:
        self._changed.set()
        self.name, self._changed = uuid.uuid4().hex, asyncio.Event()

    async def wait_for_change(self, known: str) -> None:
        """Returns when the version differs from `known`, or after `_POLL_SECONDS`."""
        for _ in range(_POLL_SECONDS if known == self.name else 0):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 1)
            if known != self.name or serve_internals.replica_is_stopping():  # An open call delays shutdown.
                return


async def follow(method: Any, deployment: str) -> AsyncIterator[Any]:
    """Calls `method` in a loop with the `version` of its last answer, and yields each answer."""
    known = ""
    while True:
        try:
            answer = await method.remote(known)
        except Exception as error:
            if not serve_internals.replica_is_stopping():  # Serve stops all deployments at once.
                logger.warning("The %s deployment did not answer: %s", deployment, error)
            await asyncio.sleep(1)
        else:
            known = answer.version
            yield answer
