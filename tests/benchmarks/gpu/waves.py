"""Sends a router some requests at once, and counts its rounds for as long as all of them decode."""

import asyncio
import random
import time
from collections import Counter

from engine.errors import RequestError
from engine.messages import Sampling
from engine.requests.request import Generation, Speculation
from engine.stats.counts import Counts

_OUTPUTS_BEFORE = 2  # of each request; by then the draft has read its prompt too


async def wave(router, scale, requests, depth, seed):
    """Returns the seconds and the counts from when all have begun until the first has ended."""
    generations = [_generation(scale, depth, f"{seed}-{index}") for index in range(requests)]
    outputs, marks = Counter(), []
    ended = asyncio.get_running_loop().create_future()

    def mark():
        marks.append((time.perf_counter(), Counts.sum([router.recorder.counts])))

    def deliver(news):
        if ended.done():
            return
        outputs.update(request_id for request_id, _ in news)
        if errors := [item for _, item in news if isinstance(item, RequestError)]:
            ended.set_exception(errors[0])
        elif any(item.ending for _, item in news):
            mark()
            ended.set_result(None)
        elif not marks and all(outputs[each.id] >= _OUTPUTS_BEFORE for each in generations):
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
