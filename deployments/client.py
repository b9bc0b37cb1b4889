"""The ingress's way to the routers. It knows what it has sent, so it outlives their death."""

import asyncio
from collections.abc import AsyncGenerator
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from engine.errors import RequestError
from engine.rounds.request import Generation, Output

_MOST_RESUMES = 3  # in a row, without a token
_READY_SECONDS = 3.0


class RouterClient:
    def __init__(self, router: DeploymentHandle[Any]) -> None:
        self._ready = router.options(method_name="ready")
        self._generate = router.options(method_name="generate", stream=True)

    async def ready(self) -> bool:
        call: Any = self._ready.remote()
        try:
            return bool(await asyncio.wait_for(call, _READY_SECONDS))
        except (TimeoutError, ray.exceptions.RayError, RayServeException):
            call.cancel()
            return False

    async def generate(self, generation: Generation) -> AsyncGenerator[Output, None]:
        """The first output is empty, and says that the request is admitted."""
        sent: list[int] = []
        failures = 0
        while True:
            # Calls made in one HTTP request's context share its id, and the balancer tells calls
            # apart by id. In an empty context each gets its own.
            outputs: Any = Context().run(self._generate.remote, replace(generation, resumed=tuple(sent)))
            admission, ended = asyncio.ensure_future(anext(outputs, None)), False
            try:
                output = await asyncio.shield(admission)
                while output is not None:
                    ended = isinstance(output, RequestError) or output.ending is not None
                    if isinstance(output, RequestError):
                        raise output
                    sent += output.tokens
                    failures = 0 if output.tokens else failures
                    yield output
                    if ended:
                        return
                    output = await anext(outputs, None)
            except (ray.exceptions.RayError, RayServeException):
                pass
            finally:
                if not ended:
                    # Serve can lose a cancellation that comes while it is still placing the call.
                    admission.add_done_callback(partial(_cancel, outputs))
            if (failures := failures + 1) > _MOST_RESUMES:
                raise RequestError("The request lost its router each time that it was resumed.", 503)


def _cancel(outputs: Any, admission: "asyncio.Future[Any]") -> None:
    if not admission.cancelled() and not admission.exception():
        outputs.cancel()
