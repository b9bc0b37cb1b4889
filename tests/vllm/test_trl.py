"""TRL's own clients, unmodified, and vLLM's packing, against the native backend."""

import json
import random

import pytest
import torch
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from trl.scripts.vllm_serve import ScriptArguments, build_command
from vllm.distributed.weight_transfer import packed_tensor

from app.config.flags import read_flags
from app.config.vllm_arguments import parse_server_config
from engine.transfer.packing import chunks
from tests.support.models import random_prompts, stock, stock_logits
from tests.support.server import Server
from tests.support.trainer import CHUNK_BYTES, GlooTrainer

PROMPTS = list(map(list, random_prompts(2)))


def vllms_layout(tensors, size=CHUNK_BYTES):
    for chunk in packed_tensor.chunks([(each.shape, each.dtype) for each in tensors], size):
        pieces = [(p.position, p.start, p.offset, p.end - p.start) for p in chunk.pieces if p.end > p.start]
        if chunk.sent:
            yield chunk.nbytes, pieces


@pytest.fixture(scope="module")
def server(tiny):
    """It has the flags that `trl vllm-serve` gives vLLM, but for the transport, since NCCL needs GPUs."""
    draft = json.dumps({"model": tiny(noise=0.05), "num_speculative_tokens": 3})
    command = build_command(ScriptArguments(model=tiny(), speculative_config=draft))
    flags = read_flags(command[command.index("serve") + 1 :])
    del flags["host"], flags["port"]
    assert parse_server_config(flags).weight_transfer_config.backend == "nccl"
    with Server(
        flags | {"weight_transfer_config": {"backend": "gloo"}}, VLLM_SERVER_DEV_MODE="1"
    ).ready() as server:
        yield server


def assert_rollouts_are(model, rollouts, n):
    for index, (answer, logprobs) in enumerate(
        zip(rollouts["completion_ids"], rollouts["logprobs"], strict=True)
    ):
        prompt = rollouts["prompt_ids"][index // n]
        expected = (stock_logits(model, prompt + answer)[len(prompt) - 1 : -1] / 0.7).log_softmax(1)
        torch.testing.assert_close(
            torch.tensor(logprobs), expected.gather(1, torch.tensor(answer)[:, None]), atol=2e-3, rtol=0
        )


def test_trl_gets_rollouts_and_their_processed_logprobs(server, tiny):
    client = VLLMClient(server.url)
    assert client.get_world_size() == 1
    assert client.get_server_info()["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert_rollouts_are(tiny(), client.generate(PROMPTS, n=4, temperature=0.7), 4)
    assert_rollouts_are(
        tiny(), client.chat([[{"role": "user", "content": "a"}]] * 2, n=2, temperature=0.7), 2
    )
    scored = client.get_sequence_logprobs(PROMPTS, [5, 5], top_logprobs=100)
    assert scored["logprob_token_ids"][0][0][0] == int(stock_logits(tiny(), PROMPTS[0])[4].argmax())
    counts = server.stats()["speculation"]
    assert 0 < counts["num_accepted_tokens"] < counts["num_draft_tokens"]
    with pytest.raises(NotImplementedError, match="needs a CUDA device"):  # All its other checks have passed.
        client.init_communicator("cpu")


def test_an_update_in_vllms_packing_between_trls_pause_and_resume(server, tiny):
    client, waiting, new = VLLMClient(server.url), AsyncVLLMClient(server.url), tiny(noise=0.1)
    trainer = GlooTrainer(server.http, vllms_layout)
    assert (waiting.get_dtype(), waiting.get_max_model_len()) == ("torch.float32", 1024)
    waiting.pause()
    with client.weight_update():
        trainer.send(dict(stock(new).named_parameters())).raise_for_status()
    waiting.resume()
    client.reset_prefix_cache()
    client.reset_encoder_cache()
    assert_rollouts_are(new, client.generate(PROMPTS, n=2, temperature=0.7), 2)


def test_our_layout_is_vllms():
    chance = random.Random(0)
    for _ in range(500):
        tensors, size = (
            [torch.empty(chance.randrange(70), dtype=torch.int8) for _ in range(8)],
            chance.randrange(16, 99),
        )
        ours = [(own[-1].offset + own[-1].size, own) for own in chunks([len(each) for each in tensors], size)]
        assert ours == list(vllms_layout(tensors, size))
