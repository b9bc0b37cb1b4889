"""Training samples from a real tiny target, and a learner that is driven without Ray."""

import functools
import random

import numpy as np
from msgspec import structs

from engine.loader.tokenizer import load_tokenizer
from engine.messages import HiddenStates, NewRequest, Sampling, Step
from engine.model.spec import FINAL, Runtime
from engine.native.loading import load_target
from engine.native.target import NativeTarget
from engine.samples import TOP_TOKENS, TrainingSample
from engine.tree import EMPTY
from proposers.registry import parse_live_config
from proposers.training.online.learner import Learner
from tests.support.models import random_prompts, spec_of

RUNTIME = Runtime(dtype="float32", kv_cache_tokens=8192)


def learning_pair(tiny):
    """A target, and a draft that has much to learn from it."""
    return tiny("llama"), tiny("llama", noise=0.25)


def narrow_prompts(count, seed=0, instruction=0):
    """One instruction of 24 tokens, and then 8 to 12 of each request's own."""
    (shared,) = random_prompts(1, 24, 24, seed=1000 + instruction)
    return [shared + own for own in random_prompts(count, 8, 12, seed)]


def favouring(tokens):
    """A `logit_bias` that keeps answers to these tokens, which makes a workload narrow."""
    return tuple((token, 20.0) for token in tokens)


@functools.cache
def _target(name):
    runtime = Runtime(dtype="float32", kv_cache_tokens=8192, aux_layers=(FINAL,))
    return NativeTarget(load_target(spec_of(name), runtime), runtime)


def samples_of(target, prompts, count=24, with_states=False, **sampling):
    """The target's answers of `count` tokens. Each request has its own seed."""
    rank, samples = _target(target), []
    for first in range(0, len(prompts), 32):
        asked = {
            str(index): NewRequest(
                str(index), tuple(prompt), len(prompt), Sampling(seed=index, logprobs=TOP_TOKENS, **sampling)
            )
            for index, prompt in enumerate(prompts[first : first + 32], first)
        }
        verdicts, added = {key: [] for key in asked}, tuple(asked.values())
        while trees := {key: EMPTY for key, own in verdicts.items() if len(own) < count}:
            for key, verdict in rank.step(Step(added, trees=trees)).verdicts.items():
                verdicts[key].append(verdict)
            added = ()
        for key, request in asked.items():
            tokens = request.tokens + tuple(verdict.tokens[0] for verdict in verdicts[key])
            top = np.array([verdict.logprobs[0].top for verdict in verdicts[key]])
            packed = top[..., 0].astype(np.int32).tobytes(), top[..., 1].astype(np.float32).tobytes()
            states = rank.states({key: range(len(tokens) - 1)}, [FINAL]) if with_states else None
            samples.append(TrainingSample(tokens, request.prompt_length, request.sampling, *packed, states))
            rank.scheduler.drop(key)
    return samples


def as_noise(samples, seed):
    """The same requests, where the target's top-k tokens are replaced by random ones."""
    generator = np.random.default_rng(seed)

    def tokens(rows):
        return generator.random((rows, 256)).argsort()[:, :TOP_TOKENS].astype(np.int32).tobytes()

    return [structs.replace(each, packed_tokens=tokens(len(each.top_tokens))) for each in samples]


def plain_sample(prompt, answer=None, states=0, **sampling):
    """For tests that run no model. `states` is a number of bytes."""
    answer = answer or random.Random(repr((prompt, sampling))).choices(range(50_000), k=8)
    packed = bytes(4 * TOP_TOKENS * len(answer))
    own = HiddenStates({}, "float32", np.zeros((1, states), np.uint8)) if states else None
    return TrainingSample((*prompt, *answer), len(prompt), Sampling(**sampling), packed, packed, own)


def described(target, folder, **proposer):
    (options,) = parse_live_config({"speculative_config": proposer | {"learn": {"folder": str(folder)}}})
    return options, options.describe(spec_of(target), load_tokenizer(target))


def learner_of(target, folder, give_way=lambda: None, **proposer):
    options, spec = described(target, folder, **proposer)
    return Learner(options, spec, options.runtime(RUNTIME), give_way)


def study(learner, samples=(), until=lambda status: False):
    """Runs the learner until it has nothing to do, and lets every swap succeed."""
    for sample in samples:
        learner.add(sample)
    while not until(learner.status()):
        serving = learner.wanted
        if not learner.work():
            break
        if learner.wanted != serving:
            learner.took_over(learner.wanted)
    return learner.status()
