"""Sends many prompts to a server at once, and keeps their results in order."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import as_completed
from contextlib import asynccontextmanager

import aiohttp
from anyio.from_thread import start_blocking_portal
from tqdm.auto import tqdm

from outrider.client import CompletionClient, Fields
from outrider.outputs import RequestOutput

_IN_FLIGHT = 256

# A job builds a prompt and its request's other fields. It runs in its task, so a bad prompt fails alone.
Job = Callable[[], tuple[Fields, Fields]]


class BatchError(ValueError):
    """Some prompts were refused. `outputs` has every prompt's result, with None for the refused ones."""

    def __init__(self, errors: dict[int, str], outputs: list[RequestOutput | None]) -> None:
        super().__init__(errors, outputs)
        self.errors, self.outputs = errors, outputs

    def __str__(self) -> str:
        first = min(self.errors)
        return (
            f"{len(self.errors)} of {len(self.outputs)} prompts failed. Prompt {first}: {self.errors[first]}"
        )


def run_batch(url: str, key: str, jobs: Sequence[Job], show_progress: bool) -> list[RequestOutput]:
    outputs: list[RequestOutput | None] = [None] * len(jobs)
    errors, tokens, slots = dict[int, str](), 0, asyncio.Semaphore(_IN_FLIGHT)

    async def answer(job: Job) -> RequestOutput:
        async with slots:
            return await client.answer(*job())

    # The event loop gets its own thread, since a notebook's thread already runs a loop. Ctrl-C cancels it.
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(_connected(url, key)) as client,
        tqdm(total=len(jobs), desc="Processed prompts", disable=not show_progress) as bar,
    ):
        tasks = {portal.start_task_soon(answer, job): index for index, job in enumerate(jobs)}
        for task in as_completed(tasks):
            try:
                outputs[tasks[task]] = output = task.result()
                tokens += sum(len(each.token_ids) for each in output.outputs)
            except Exception as error:  # Whatever is wrong with one prompt, the others' results are kept.
                server_gone = isinstance(error, aiohttp.ClientError)
                cause = f"The server has gone: {error}" if server_gone else str(error)
                if not errors and len(jobs) > 1:
                    bar.write(f"Prompt {tasks[task]} failed, and the rest go on: {cause}", sys.stderr)
                errors[tasks[task]] = cause
            if seconds := bar.format_dict["elapsed"]:
                bar.set_postfix_str(f"{tokens / seconds:.1f} tokens/s", refresh=False)
            bar.update()
    for warning in client.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if errors:
        raise BatchError(errors, outputs)
    return [output for output in outputs if output]


@asynccontextmanager
async def _connected(url: str, key: str) -> AsyncIterator[CompletionClient]:
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {key}"},
        timeout=aiohttp.ClientTimeout(),
    ) as http:
        yield CompletionClient(http)
