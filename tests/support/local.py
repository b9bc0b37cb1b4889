"""The real HTTP API on an in-process engine, for tests that need to reach inside it, or no Ray."""

import asyncio
import socket
import threading

import httpx
import uvicorn

from app.api.prompts import ChatFormat, Prompts
from app.api.routes import create_api
from app.api.service import Service
from app.config import ServerConfig
from engine.rounds.request import Output
from engine.stats.cluster import Cluster, Report
from engine.stats.summary import cluster_json
from tests.support.server import Client, wait_for


class LocalServer(Client):
    def __init__(self, engine, **config):
        self.engine, self._rounds = engine, None
        chat_format = ChatFormat.of(engine.tokenizer, ServerConfig(model="tiny", **config), {})
        service = Service("tiny", Prompts(engine.tokenizer.backend_tokenizer, chat_format, engine.spec), self)
        self._server = uvicorn.Server(uvicorn.Config(create_api(service, self, None), log_level="error"))
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_for(lambda: self._server.started)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()

    async def ready(self):
        return True

    async def generate(self, generation):
        router = self.engine.router
        self._rounds = self._rounds or asyncio.create_task(router.run())
        request = router.submit(generation)
        try:
            yield Output()
            async for output in request.outputs():
                yield output
        finally:
            router.cancel(request.id)

    async def call(self, method):
        cluster, details = (
            Cluster(),
            self.engine.router.describe() | {"backend": "native", "dtype": "float32"},
        )
        cluster.receive(Report("local", 0, 0, self.engine.counts, details=details), 0.0)
        return {"model": "tiny", **cluster_json(cluster, 0.0)}
