"""A speculator inside vLLM is loaded with the target, so a live change cannot bring in another."""

import asyncio

import pytest

from app.config.server import ServerConfig
from app.plan.plan import make_plan
from deployments.draft.proposer_set import ProposerSet
from engine.errors import ConfigError
from proposers.registry import parse_live_config


@pytest.mark.parametrize("backend", ["native", "vllm"])
def test_one_that_the_target_has_not_loaded_is_refused(tiny, backend):
    lineup = ProposerSet(make_plan(ServerConfig(model=tiny(), backend=backend)).resolved, None, None)
    proposers = parse_live_config(
        {"speculative_config": {"method": "dspark", "model": "head", "backend": "vllm"}}
    )
    with pytest.raises(ConfigError, match=r"dspark:head runs inside vLLM.* Put it in args"):
        asyncio.run(lineup.change(proposers, {}))
