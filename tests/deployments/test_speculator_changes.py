"""A speculator inside vLLM is loaded with the target, so a live change cannot bring in another."""

import asyncio

import pytest

from app.config import ServerConfig
from app.plan import make_plan
from deployments.draft import DraftSupervisor
from engine.errors import ConfigError


@pytest.mark.parametrize("backend", ["native", "vllm"])
def test_one_that_the_target_has_not_loaded_is_refused(tiny, backend):
    supervisor = DraftSupervisor(make_plan(ServerConfig(model=tiny(), backend=backend)).blueprint)
    with pytest.raises(ConfigError, match=r"dspark:head runs inside vLLM.* Put it in args"):
        asyncio.run(supervisor.reconfigure({"speculative_config": {"method": "dspark", "model": "head"}}))
