"""The OpenAI Agents SDK against the real SmolLM3."""

import asyncio

import pytest

from tests.support.models import downloaded
from tests.support.server import Server

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM3-3B"


def test_an_agent_finishes_a_task_that_needs_two_tool_calls():
    from tests.support.agent import ask_for_balance  # slow to import, and every run collects this file

    downloaded(MODEL)
    args = {"model": MODEL, "max_model_len": 2048, "speculative_config": {"method": "ngram"}}
    with Server(args).ready() as server:
        answer, calls = asyncio.run(ask_for_balance(server.url, MODEL, streamed=True))
    assert calls.index(("find_account", "Ada")) < calls.index(("get_balance", "K-7291"))
    assert "4816" in answer.replace(",", "")
