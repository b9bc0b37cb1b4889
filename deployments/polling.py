"""How a deployment tells others of a change: they keep a call open, which it answers at the change."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

from engine.logs import logger

_POLL_SECONDS = 20.0


class Version:
    def __init__(self) -> None:
        self.name = uuid.uuid4().hex
        self._changed = asyncio.Event()

    def advance(self) -> None:
        self._changed.set()
        self.name, self._changed = uuid.uuid4().hex, asyncio.Event()

    async def other_than(self, known: str) -> None:
        """Waits a while for a version other than the one that the caller knows."""
        if known == self.name:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_SECONDS)


async def follow(method: Any, deployment: str) -> AsyncIterator[Any]:
    """Each answer of a deployment's method that takes the last `version` seen."""
    known = ""
    while True:
        try:
            answer = await method.remote(known)
        except Exception as error:
            logger.warning("The %s deployment did not answer: %s", deployment, error)
            await asyncio.sleep(1)
        else:
            known = answer.version
            yield answer
