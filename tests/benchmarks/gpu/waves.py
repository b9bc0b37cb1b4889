"""Sends a router some requests at once, and counts its rounds for as long as all of them decode."""

import asyncio
import random
import time
from collections import Counter

from engine.errors import RequestError
from engine.messages import Sampling
from engine.requests.request import Generation, Speculation
from engine.stats.counts import Counts

# With this many tokens of each request, the draft has read its prompt too. Outputs cannot be counted, since
# the router joins those of quick rounds.
_TOKENS_BEFORE = 2


async def wave(router, scale, requests, depth, seed):
    """Returns the seconds and the counts from when all have begun until the first has ended."""
    generations = [_generation(scale, depth, f"{seed}-{index}") for index in range(requests)]
    tokens, marks = Counter(), []
    ended = asyncio.get_running_loop().create_future()

    def mark():
        marks.append((time.perf_counter(), Counts.sum([router.recorder.counts])))

    def deliver(news):
        if ended.done():
            return
        if errors := [item for _, item in news if isinstance(item, RequestError)]:
            return ended.set_exception(errors[0])
        tokens.update({request_id: len(item.tokens) for request_id, item in news})
        if any(item.ending for _, item in news):
            mark()
            ended.set_result(None)
        elif not marks and all(tokens[each.id] >= _TOKENS_BEFORE for each in generations):
            mark()

    router.deliver = deliver
    for each in generations:
        router.submit(each)
    await ended
    for each in generations:
        router.cancel(each.id)
    while router.busy:
        await asyncio.sleep(0.01)
    assert len(marks) == 2, "A request ended before all had begun: the caches do not hold this batch."
    (began, before), (end, after) = marks
    return end - began, after.since(before)


def _generation(scale, depth, name):
    """The same prompt and seed at every depth, under an id and a prefix cache of its own."""
    chance, request_id = random.Random(name), f"{name}-{depth}"
    prompt = tuple(chance.choices(range(scale.target.vocab_size), k=scale.context))
    sampling = Sampling(
        temperature=scale.temperature, top_p=0.9, seed=chance.getrandbits(31), cache_salt=request_id
    )
    return Generation(request_id, prompt, sampling, scale.new_tokens, speculation=Speculation(depth))
