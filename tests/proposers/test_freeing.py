"""Workers freeze the garbage collector's objects, so a model in a reference cycle would never be freed."""

import gc
import weakref

import pytest

from tests.support.engine import Engine, speculated
from tests.support.models import random_prompts


@pytest.mark.parametrize("depth", [3, "auto"])
def test_a_drafter_and_a_router_are_freed_without_the_garbage_collector(tiny, depth):
    engine = Engine(tiny(), {"model": tiny(noise=0.05)})
    outputs = engine.run(random_prompts(2), 20, depth=depth)
    assert depth == "auto" or speculated(outputs)
    gc.collect()
    references = [weakref.ref(engine.proposers[0]), weakref.ref(engine.router)]
    gc.disable()
    try:
        engine.target.runner.connect({})
        del engine
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
