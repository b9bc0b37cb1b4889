"""How a deployment tells others of a change: they keep a call open, which it answers at the change."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

from deployments import internals
from engine.logs import logger

_POLL_SECONDS = 20


class Version:
    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._changed = asyncio.Event()

    def advance(self) -> None:
        self._changed.set()
        self.name, self._changed = uuid.uuid4().hex, asyncio.Event()

    async def other_than(self, known: str) -> None:
        """Waits a while for a version other than the one that the caller knows."""
        for _ in range(_POLL_SECONDS if known == self.name else 0):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 1)
            if known != self.name or internals.replica_is_stopping():  # Serve would wait for this call.
                return


async def follow(method: Any, deployment: str) -> AsyncIterator[Any]:
    """Each answer of a deployment's method that takes the last `version` seen."""
    known = ""
    while True:
        try:
            answer = await method.remote(known)
        except Exception as error:
            if not internals.replica_is_stopping():  # Serve stops all deployments at once.
                logger.warning("The %s deployment did not answer: %s", deployment, error)
            await asyncio.sleep(1)
        else:
            known = answer.version
            yield answer
