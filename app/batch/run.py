"""Sends a batch's requests to a server, many at once, and records their results in vLLM's format."""

import asyncio
import json
import uuid
from collections.abc import Iterator
from typing import Any

import aiohttp
from tqdm import tqdm

from app.batch.files import BatchRow, ResultFile
from app.protocol.errors import error_body
from app.server_client import RemoteError, base_url, key_headers
from engine.errors import RequestError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_RETRY_SECONDS = 1.0
_MOST_TRIES = 120  # of one request while the server is unavailable. A full queue is waited for without end.


def run_batch(
    results: ResultFile, total: int, url: str, key: str | None, concurrency: int, priority: int
) -> None:
    """Raises RemoteError if the server is lost. Rows without a result are left for the next run."""
    pending = results.pending

    async def work(http: aiohttp.ClientSession, rows: Iterator[BatchRow], bar: "tqdm[Any]") -> None:
        for row in rows:
            results.add(_result(row, *await _answer(http, base_url(url), row, priority)))
            bar.update()

    async def main(bar: "tqdm[Any]") -> None:
        unlimited, rows = aiohttp.TCPConnector(limit=0), iter(pending)
        async with aiohttp.ClientSession(
            connector=unlimited, headers=key_headers(key), timeout=aiohttp.ClientTimeout()
        ) as http:
            workers = [asyncio.create_task(work(http, rows, bar)) for _ in pending[:concurrency]]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()

    with tqdm(total=total, initial=total - len(pending), desc="Running batch", unit="req") as bar:
        asyncio.run(main(bar))


async def _answer(http: aiohttp.ClientSession, base: str, row: BatchRow, priority: int) -> tuple[int, Any]:
    """Returns the status and the body of the server's reply."""
    if row.url not in ROUTES:
        return 400, error_body(RequestError(f"The url {row.url!r} is none of {', '.join(ROUTES)}."))
    body, tries = {"priority": priority} | row.body | {"stream": False}, 0
    while True:
        try:
            async with http.post(base + row.url, json=body) as response:
                status, reply = response.status, await response.read()
        except aiohttp.ClientError as error:
            raise RemoteError(f"Cannot reach {base}: {str(error) or type(error).__name__}") from None
        tries += status == 503
        if status in (401, 403) or tries >= _MOST_TRIES:
            raise RemoteError(f"{base} answered {status}: {reply[:300].decode(errors='replace')}")
        if status not in (429, 503):
            break
        await asyncio.sleep(_RETRY_SECONDS)
    try:
        return status, json.loads(reply)
    except ValueError:
        raise RemoteError(f"{base} answered {status}, and not in JSON.") from None


def _result(row: BatchRow, status: int, reply: Any) -> dict[str, Any]:
    number, failed = uuid.uuid4().hex, status != 200
    response = {"status_code": status, "request_id": f"batch-{number}", "body": None if failed else reply}
    return {
        "id": f"outrider-{number}",
        "custom_id": row.custom_id,
        "response": response,
        "error": reply if failed else None,
    }
