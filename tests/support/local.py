"""The real HTTP API on an in-process engine, for tests that need to reach inside it, or no Ray."""

import asyncio
import socket
import tempfile
import threading
from types import SimpleNamespace

import httpx
import uvicorn

from app.api.service import ApiService
from app.chat.chat_format import ChatFormat
from app.chat.prompt_tokenizer import PromptTokenizer
from app.config.server import ServerConfig
from app.http.admin_routes import Admin
from app.http.middleware import with_middleware
from app.http.routes import create_api
from engine.stats.cluster import ClusterStats, RouterReport
from engine.stats.http import HttpCounts
from engine.stats.prometheus import prometheus_text
from engine.stats.summary import cluster_json
from engine.wire.router_client import RouterClient
from engine.wire.router_server import RouterServer
from engine.wire.sockets import WireNode
from outrider import LLM
from tests.support.server import Client, wait_for


def service_of(prompts, engine, model="tiny", **config):
    config = ServerConfig(model=model, **config)
    return ApiService(model, prompts, engine, config, config.seed)


def api_of(service, api_key=None):
    """The routes without statistics, and with the admin routes off."""
    return create_api(service, None, api_key, Admin(ServerConfig(model="tiny"), None, "float32", True))


class LocalServer(Client):
    def __init__(self, engine, api_key=None, **config):
        self.engine, self._client, self._folder = engine, None, tempfile.TemporaryDirectory()
        config, self._counts = ServerConfig(model="tiny", **config), HttpCounts()
        chat_format = ChatFormat.of(engine.tokenizer, config, {})
        prompts = PromptTokenizer(engine.tokenizer.backend_tokenizer, chat_format, engine.spec)
        service = ApiService("tiny", prompts, self, config, config.seed)
        admin = Admin(config, self.call_admin, "float32", is_native=True)
        app = with_middleware(
            create_api(service, self, api_key, admin), config, self._counts, behind_serve=False
        )
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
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
        self._folder.cleanup()

    @property
    def max_model_len(self):
        return self.engine.target.info.max_model_len

    @property
    def state(self):
        return self.engine.router.state

    async def call_admin(self, operation, *arguments):
        """Only a deployment can change anything."""
        assert operation == "state"
        return self.state

    async def ready(self):
        return True

    def start(self, generation, sink):
        if self._client is None:  # on the server's own event loop
            front = RouterServer(self.engine.router, WireNode("here", "127.0.0.1", self._folder.name))
            self._client = RouterClient("here")
            self._client.use([front.address])
            self._loops = [asyncio.create_task(each.run()) for each in (self.engine.router, front)]
        self._client.start(generation, sink)

    def cancel(self, request_id):
        self._client.cancel(request_id)

    async def call(self, method):
        cluster, details = (
            ClusterStats(),
            self.engine.router.describe() | {"backend": "native", "dtype": "float32"},
        )
        cluster.receive(RouterReport("local", 0, 0, self.engine.counts, details=details), 0.0)
        if method == "prometheus":
            return prometheus_text("tiny", cluster, 0.0, self._counts)
        return {"model": "tiny", **cluster_json(cluster, 0.0)}


def attached_llm(server):
    """An `LLM` that uses this server in place of starting its own."""
    llm = LLM.__new__(LLM)
    llm._server = SimpleNamespace(url=server.url, key="none", close=SimpleNamespace(alive=True))
    llm._loaded_adapters = {}
    return llm
