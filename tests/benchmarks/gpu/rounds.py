"""The real router's rounds over the wire, with and without a draft."""

import asyncio
import gc
import tempfile

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from engine.contracts import DRAFT_LOST
from engine.controller.proposer_handle import HandleOptions, ProposerHandle
from engine.rounds.router import Router
from engine.stats.counts import PHASES, Counts
from engine.wire.protocol import Route
from engine.wire.remote_target import RemoteTarget
from engine.wire.sockets import WireNode
from tests.benchmarks.gpu.scales import DEVICE
from tests.benchmarks.gpu.waves import wave
from tests.benchmarks.gpu.workers import DRAFT, worker

REQUESTS = (1, 32)
PLAIN, FIXED = "plain", "depth 3"
DEPTHS = {PLAIN: 0, FIXED: 3, "auto": "auto"}
COLUMNS = ("requests", "mode", "tokens/s", "x plain", "ms/round", *PHASES, "tokens/round", "accepted")


def report(scale):
    with tempfile.TemporaryDirectory() as folder:
        node = WireNode("here", "127.0.0.1", folder)
        # One after the other, so that neither is loading while the other times its passes.
        with worker("target", scale, node) as (rank, _), worker(DRAFT, scale, node) as draft:
            problems = asyncio.run(_serve(scale, node, rank, *draft))
    if problems:
        raise SystemExit("\n".join(problems))


async def _serve(scale, node, rank, draft, draft_info):
    target = RemoteTarget(node.id)
    await target.connect([rank])
    target.offer()
    tokenizer = Tokenizer(WordLevel({f"w{n}": n for n in range(scale.target.vocab_size)}, "w0"))
    router = Router(target, [ProposerHandle(HandleOptions(DRAFT, "draft_model"), draft_info)], tokenizer)
    gc.freeze()

    async def compare_placements():
        print(
            "Acceptance is artificial: the two random models share an embedding and, nearly, a head.\n"
            "Phases are in ms a round, tokens/round is for one request, and accepted is of drafted tokens."
        )
        problems = []
        for placement, address in {"colocated": None, "in a process of its own": draft}.items():
            print(f"With the draft {placement}:")
            target.set_routes({DRAFT: Route(DRAFT, address, draft_info)})
            router.handles[0].connect(draft_info)
            problems += await _compare(router, scale)
        return problems

    tasks = [asyncio.create_task(each) for each in (compare_placements(), router.run(), target.lost.wait())]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    return ["The target was lost."] if target.lost.is_set() else done.pop().result()


async def _compare(router, scale):
    """Prints the table, and returns what is wrong with it."""
    _print_row(COLUMNS)
    problems = []
    for requests in REQUESTS:
        waves = {mode: [] for mode in DEPTHS}
        for turn in range(1 + scale.turns):  # the modes take turns, so that any drift hits all alike
            for mode, depth in DEPTHS.items():
                waves[mode].append(await wave(router, scale, requests, depth, f"{requests}-{turn}"))
        rates = {}
        for mode, (_, *warm) in waves.items():
            seconds, counts = sum(own for own, _ in warm), Counts.sum(own for _, own in warm)
            rates[mode] = counts.total.tokens / seconds
            speeds = f"{rates[mode]:.0f}", f"{rates[mode] / rates[PLAIN]:.2f}"
            _print_row([requests, mode, *speeds, *_round_cells(seconds, counts)])
            problems += [f"{mode}, {requests} at once: {each}" for each in _problems(mode, counts)]
    return problems


def _round_cells(seconds, counts):
    total, phases = counts.total, [counts.get("phase_seconds", phase) for phase in PHASES]
    return [
        *(f"{1e3 * each / counts.get('decode_rounds'):.2f}" for each in (seconds, *phases)),
        f"{total.tokens / total.rounds:.2f}",
        f"{total.draft_acceptance_rate:.0%}" if total.draft_tokens else "-",
    ]


def _problems(mode, counts):
    accepted, drafted = counts.total.accepted_tokens, counts.total.draft_tokens
    if mode == FIXED and not 0 < accepted < drafted:
        yield f"{accepted} of {drafted} drafted tokens were accepted, where some should be and some not."
    if DEVICE == "cuda" and counts.get("fallbacks", DRAFT_LOST):  # a busy CPU may well miss one
        yield "the draft died or missed a deadline."


def _print_row(cells):
    print(*(f"{cell:>{max(7, len(name))}}" for cell, name in zip(cells, COLUMNS, strict=True)))
