"""Trains a small model with GRPO to answer sums rightly and briefly. A running server makes the rollouts.

    outrider serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --admin-routes \
        --logprobs-mode processed_logprobs --speculative-config '{"method": "suffix"}'
    python examples/grpo.py --folder policy

After each step the policy is saved in the folder, and the server is told to read it.
"""

import argparse
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

PROMPTS, GROUP, MAX_TOKENS = 4, 8, 24  # A step has `PROMPTS` groups of `GROUP` answers.
LEARNING_RATE, CLIP = 1e-5, 0.2


@dataclass(frozen=True)
class Group:
    """The answers to one prompt."""

    prompt: list[int]
    answers: list[list[int]]
    logprobs: list[list[float]]  # of each answer's tokens, as the server sampled them
    rewards: torch.Tensor


def post(url: str, **body: object) -> Any:
    response = httpx.post(url, json=body, timeout=600)
    if response.is_error:
        raise SystemExit(f"{url} answered {response.status_code}: {response.text}")
    return response.json()


def reward(text: str, tokens: int, total: int) -> float:
    """An answer earns 1 if its last number is the sum, and up to 0.5 more for being short."""
    is_right = re.findall(r"\d+", text)[-1:] == [str(total)]
    return is_right * (1.5 - 0.5 * tokens / MAX_TOKENS)


def roll_out(url: str, chance: random.Random) -> Group:
    a, b = chance.randrange(1, 20), chance.randrange(1, 10)
    reply = post(
        f"{url}/v1/chat/completions",
        messages=[{"role": "user", "content": f"What is {a} + {b}?"}],
        n=GROUP,
        max_tokens=MAX_TOKENS,
        temperature=1.0,
        seed=chance.randrange(1 << 31),
        logprobs=True,
        return_token_ids=True,
    )
    choices = reply["choices"]
    return Group(
        reply["prompt_token_ids"],
        [each["token_ids"] for each in choices],
        [[token["logprob"] for token in each["logprobs"]["content"]] for each in choices],
        torch.tensor([reward(each["message"]["content"], len(each["token_ids"]), a + b) for each in choices]),
    )


def loss_of(policy: PreTrainedModel, group: Group) -> torch.Tensor:
    """The clipped objective, in which an answer's advantage is its reward's z-score within the group."""
    answers, sampled = (
        torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        for rows in (group.answers, group.logprobs)
    )
    lengths = torch.tensor([len(answer) for answer in group.answers])
    mask = torch.arange(answers.shape[1]) < lengths[:, None]
    tokens = torch.cat([torch.tensor(group.prompt).expand(GROUP, -1), answers[:, :-1]], 1)
    logits = policy(tokens, logits_to_keep=answers.shape[1], use_cache=False).logits
    ratios = (logits.log_softmax(2).gather(2, answers[:, :, None])[:, :, 0] - sampled).exp()
    advantages = ((group.rewards - group.rewards.mean()) / group.rewards.std())[:, None]
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -((gains * mask).sum(1) / lengths).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--folder", type=Path, required=True, help="The server must be able to read it.")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimiser, chance = torch.optim.Adam(policy.parameters(), LEARNING_RATE), random.Random(0)
    for step in range(args.steps):
        policy.save_pretrained(args.folder)
        post(f"{args.url}/update_weights_from_disk", model_path=str(args.folder.resolve()))
        groups = [roll_out(args.url, chance) for _ in range(PROMPTS)]
        print(f"step {step}: reward {torch.cat([each.rewards for each in groups]).mean():.3f}", flush=True)
        optimiser.zero_grad()
        for group in groups:
            if group.rewards.std() > 0:  # Equal rewards teach nothing.
                (loss_of(policy, group) / PROMPTS).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimiser.step()
    policy.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
