"""The training samples of an in-process router, as a trainer gets them over the wire."""

import asyncio
from unittest import mock

import torch

from engine.cache.hidden_states import unpack
from engine.model.spec import FINAL
from engine.rounds import sample_recorder
from tests.support import heads
from tests.support.engine import Inbox
from tests.support.models import stock_logits
from tests.support.wire import Trainer


def taught(router, generations, with_states=False, share=1e3):
    """Returns the outputs, and the samples by request seed. By default, recording has no time limit."""

    async def main():
        async with Trainer(with_states) as trainer:
            router.trainers = {"drafter": trainer.teacher}
            inbox, requests = Inbox(router), [router.submit(each) for each in generations]
            while router.busy:
                await router.run_round()
            await trainer.caught_up()
            router.trainers = {}
            return list(map(inbox.whole, requests)), {each.sampling.seed: each for each in trainer.samples}

    with mock.patch.object(sample_recorder, "TIME_SHARE", share):
        return asyncio.run(main())


def assert_is_the_targets(sample, model, text, known=20):
    """`text` is the whole request, and `known` is how many top-k logprobs the target could give."""
    cut = sample.sampling.cut_tokens
    assert sample.tokens == tuple(text[cut:])
    expected = stock_logits(model, text[:-1])[cut + sample.prompt_length - 1 :].log_softmax(1)
    tokens, logprobs = (torch.tensor(each[:, :known]) for each in (sample.top_tokens, sample.top_logprobs))
    torch.testing.assert_close(logprobs, expected.topk(known).values, atol=1e-3, rtol=0)
    torch.testing.assert_close(logprobs, expected.gather(1, tokens.long()), atol=1e-3, rtol=0)
    assert not torch.tensor(sample.top_logprobs[:, known:]).exp().any()
    if sample.states:
        (states,) = unpack(sample.states, torch.device("cpu"), torch.float32).values()
        torch.testing.assert_close(
            states, heads.stock_states(model, text[:-1], [FINAL])[cut:], atol=1e-3, rtol=0
        )
