"""What a draft gains by learning from one workload, and what its learning costs the requests meanwhile.

python -m tests.benchmarks.learning URL [--prompts FILE] [--cost REQUESTS] > result.json
python -m tests.benchmarks.learning --plot curves.png narrow.json broad.json

The server has one proposer, which learns into an empty folder. Without --prompts it gets support tickets.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from app.files.reading import read_prompts
from tests.benchmarks.tickets import tickets
from tests.benchmarks.worst_bodies import Remote
from tests.support.server import speculation, wait_for

REQUESTS, CLIENTS, DEPTH = 160, 8, 4
COST_REQUESTS = 40  # enough to keep the trainer at work
PAUSE_SECONDS = 5  # after which the trainer is at work again


def answer(server, messages, seed, depth, learn=False, tokens=48, temperature=0.7, method=None):
    wish = {"num_speculative_tokens": depth, "learn": learn, "method": method}
    began, text = time.perf_counter(), ""
    for chunk in server.stream(
        messages, max_tokens=tokens, temperature=temperature, seed=seed, speculation=wish
    ):
        text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
    later = chunk["usage"]["completion_tokens"] - 1
    counts = speculation(chunk)
    # The accepted tokens of an answer's last round may include some after its stop token.
    rounds = max(counts["num_spec_steps"], later - counts["num_accepted_draft_tokens"])
    return {"text": text, "tokens": later, "rounds": rounds, "seconds": time.perf_counter() - began}


def together(server, prompts, depth, **options):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(lambda i: answer(server, prompts[i], i, depth, **options), range(len(prompts))))


def score(server, unseen, method=None):
    """Tokens per round of greedy requests, and the texts."""
    answers = together(server, unseen, DEPTH, temperature=0, method=method)
    tokens, rounds = (sum(each[key] for each in answers) for key in ("tokens", "rounds"))
    return tokens / rounds, [each["text"] for each in answers]


def learners(server):
    return (server.stats().get("learning") or {}).get("proposers", {}).values()


def learning(server):
    (own,) = learners(server)
    return own


def let_learn(server, minutes, quiet_polls=5):
    """Waits until the learner has nothing more to do, or the time is up. Returns the seconds."""
    began, quiet = time.monotonic(), 0
    while quiet < quiet_polls and time.monotonic() < began + 60 * minutes:
        time.sleep(PAUSE_SECONDS)
        quiet = quiet + 1 if learning(server)["state"] == "collecting" else 0
    return time.monotonic() - began


def disturb(server, prompts):
    """Each request is sent, to be learned from, when the trainer is at work. It is also sent before and
    after that, while the trainer waits, so that the machine's drift cancels."""
    calm, disturbed, working, same = [], [], 0, True
    for seed, messages in enumerate(prompts):
        answer(server, messages, seed, DEPTH, tokens=3)  # all three then find the prompt in the caches
        before = answer(server, messages, seed, DEPTH)
        time.sleep(PAUSE_SECONDS)
        working += learning(server)["state"] != "collecting"
        during, after = (answer(server, messages, seed, DEPTH, learn) for learn in (True, False))
        calm.append((before["seconds"] + after["seconds"]) / 2)
        disturbed.append(during["seconds"])
        same &= before["text"] == during["text"] == after["text"]
    ratios = [a / b for a, b in zip(calm, disturbed, strict=True)]
    return {
        "speed": sum(calm) / sum(disturbed),
        "standard_error": statistics.stdev(ratios) / len(ratios) ** 0.5,
        "requests": len(calm),
        "trainer_at_work": working,
        "same_text": same,
    }


def measure(server, traffic, unseen, idle_minutes):
    before, texts = score(server, unseen)
    together(server, traffic, "auto", learn=True)
    idle_from = time.time()
    idle, learned = let_learn(server, idle_minutes), learning(server)
    after, later = score(server, unseen)
    same = sum(first == second for first, second in zip(texts, later, strict=True))
    return {
        "tokens_per_round": {"before": before, "after": after},
        "same_text": f"{same} of {len(unseen)}",
        "idle_from": idle_from,
        "idle_seconds": idle,
        "learning": learned,
    }


def plot(path, results):
    from matplotlib.figure import Figure

    figure = Figure((4.2 * len(results), 3.2), layout="constrained")
    for axes, result in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0], results, strict=True
    ):
        saved = json.loads(Path(result).read_text())
        curve = saved["learning"]["curve"]
        trials = [each for each in curve if each["outcome"] in ("promoted", "deferred", "declined")]
        x = [(each["time"] - saved["idle_from"]) / 60 for each in trials]
        y = [each["candidate"] for each in trials]
        axes.errorbar(
            [0, *x], [trials[0]["serving"], *y], [0, *(each["noise"] for each in trials)], marker="."
        )
        won = [index for index, each in enumerate(trials) if each["outcome"] == "promoted"]
        axes.plot([x[i] for i in won], [y[i] for i in won], "^", markersize=9, label="promoted")
        axes.set(title=Path(result).stem, xlabel="Minutes after the workload")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(f"Tokens per round at depth {DEPTH}")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", help="the server's URL, or with --plot the saved results")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--unseen", type=int, default=40)
    parser.add_argument("--idle-minutes", type=float, default=10)
    parser.add_argument("--cost", type=int, metavar="REQUESTS", help="measure the cost, and not the gain")
    parser.add_argument("--plot")
    args = parser.parse_args()
    if args.plot:
        return plot(args.plot, args.sources)
    traffic, unseen = tickets(REQUESTS), tickets(args.unseen, unseen=True)
    if args.prompts:
        chats = [list(prompt.messages) for prompt in read_prompts(args.prompts)]
        random.Random(0).shuffle(chats)
        unseen, traffic = chats[: args.unseen], chats[args.unseen :][:REQUESTS]
    server = Remote(args.sources[0])
    wait_for(lambda: [each["state"] for each in learners(server)] == ["collecting"], 300)
    if args.cost:
        together(server, traffic[:COST_REQUESTS], "auto", learn=True)
        result = disturb(server, traffic[: args.cost])
    else:
        result = measure(server, traffic, unseen, args.idle_minutes)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
