"""Whether a draft that goes on learning follows a policy that drifts, against a frozen copy of itself.

python -m tests.benchmarks.drift > result.json
python -m tests.benchmarks.drift --plot drift.png result.json

The draft first learns on the starting policy, and a copy of it is then frozen. The policy drifts in short
fine-tunes on a larger model's answers. After each, the server takes the weights and answers further prompts.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.benchmarks import narrow
from tests.benchmarks.learning import (
    DEPTH,
    answer,
    learners,
    learning,
    let_learn,
    score,
    together,
)
from tests.support.server import Server, wait_for

DRAFT, POLICY, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
FINE_TUNES, STEPS, BATCH, LEARNING_RATE = 3, 4, 4, 3e-5
REQUESTS, UNSEEN, TIMED, TOKENS = 120, 40, 12, 48
ARMS = {"learning": {"method": "learning"}, "frozen": {"method": "frozen"}}


def taught(prompts):
    """The teacher's greedy answers, as batches of inputs and labels."""
    tokenizer = AutoTokenizer.from_pretrained(TEACHER, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER)
    tokens = teacher.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    answers = tokens[:, inputs["input_ids"].shape[1] :]
    is_end = answers == tokenizer.eos_token_id
    is_answer = (
        is_end.cumsum(1) <= is_end
    )  # The first end token belongs to the answer, and the rest is padding.
    mask = torch.cat([inputs["attention_mask"], is_answer], 1)
    labels = torch.cat([torch.full_like(inputs["input_ids"], -100), answers.where(is_answer, -100)], 1)
    return zip(*(each.split(BATCH) for each in (tokens, mask, labels)), strict=True)


def write_policies(prompts, folder):
    """Returns the folder of the policy after each fine-tune."""
    batches, policy = taught(prompts), AutoModelForCausalLM.from_pretrained(POLICY, dtype=torch.float32)
    optimiser = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    for step, (tokens, mask, labels) in enumerate(batches, 1):
        optimiser.zero_grad()
        policy(tokens, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
        optimiser.step()
        if not step % STEPS:
            policy.save_pretrained(folder / f"policy-{step // STEPS}")
    return sorted(folder.glob("policy-*"))


def learn(server, prompts, minutes):
    """Sends the traffic, and pauses the server as a trainer would, until the learner has nothing to do."""
    together(server, prompts, "auto", learn=True)
    server.http.post("/pause?mode=wait").raise_for_status()
    seconds = let_learn(server, minutes, quiet_polls=3)
    server.http.post("/resume").raise_for_status()
    return seconds


def compare(server, unseen):
    scores = {name: score(server, unseen, **wish) for name, wish in ARMS.items()}
    assert scores["learning"][1] == scores["frozen"][1], "The drafts changed an answer."
    return {name: tokens_per_round for name, (tokens_per_round, _) in scores.items()}


def speeds(server, unseen):
    """One greedy request at a time, with the prompt in the caches, and the arms in turn."""
    arms = {name: ("auto", wish) for name, wish in ARMS.items()} | {"plain": (0, {})}
    answers = {name: [] for name in arms}
    for messages in unseen[:TIMED]:
        for name, (depth, wish) in arms.items():
            answer(server, messages, 0, depth, tokens=3, **wish)
            answers[name].append(answer(server, messages, 0, depth, temperature=0, **wish))
    return {
        name: sum(each["tokens"] for each in own) / sum(each["seconds"] for each in own)
        for name, own in answers.items()
    }


def measure(workload, folder, minutes):
    taught_on = FINE_TUNES * STEPS * BATCH
    prompts = narrow.prompts(workload, UNSEEN + taught_on + (FINE_TUNES + 1) * REQUESTS)
    random.Random(0).shuffle(prompts)
    unseen, *traffic = ([prompts.pop() for _ in range(n)] for n in (UNSEEN, *[REQUESTS] * (FINE_TUNES + 1)))
    policies = write_policies(prompts, folder)
    learner = {"name": "learning", "model": DRAFT, "learn": {"folder": str(folder / "learned")}}
    config = {"model": POLICY, "admin_routes": True, "max_model_len": 2048, "speculative_config": learner}
    with Server(config, RAY_OVERRIDE_RESOURCES="{}").ready() as server:
        wait_for(lambda: [each["state"] for each in learners(server)] == ["collecting"], 300)
        idle = learn(server, traffic[0], 2 * minutes)
        version = folder / "learned" / f"v{learning(server)['version']:06}"
        frozen = shutil.copytree(version, folder / "frozen")
        server.change_proposers([learner, {"name": "frozen", "model": DRAFT, "weights": str(frozen)}])
        stages = [compare(server, unseen) | {"idle_seconds": idle}]
        for policy, own in zip(policies, traffic[1:], strict=True):
            server.http.post("/update_weights_from_disk", json={"model_path": str(policy)}).raise_for_status()
            idle = learn(server, own, minutes)
            stages.append(compare(server, unseen) | {"idle_seconds": idle})
            print(stages[-1], file=sys.stderr)
        return {"stages": stages, "tokens_per_second": speeds(server, unseen), "learning": learning(server)}


def plot(path, result):
    from matplotlib.figure import Figure

    figure, stages = Figure((5.6, 3.2), layout="constrained"), json.loads(result.read_text())["stages"]
    axes = figure.subplots()
    for name, label in (("learning", "Goes on learning"), ("frozen", "Frozen")):
        axes.plot([stage[name] for stage in stages], marker="o", label=label)
    axes.set(xlabel="Fine-tunes of the policy", ylabel=f"Tokens per round at depth {DEPTH}")
    axes.set_xticks(range(len(stages)))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", nargs="?", type=Path, help="with --plot, the saved result")
    parser.add_argument("--workload", choices=narrow.WORKLOADS, default="reviews")
    parser.add_argument(
        "--idle-minutes", type=float, default=2, help="after a fine-tune; twice that at first"
    )
    parser.add_argument("--plot")
    args = parser.parse_args()
    if args.plot:
        return plot(args.plot, args.result)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(args.workload, Path(folder), args.idle_minutes), indent=1))


if __name__ == "__main__":
    main()
