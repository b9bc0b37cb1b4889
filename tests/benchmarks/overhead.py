"""Time per round outside the models, by batch size and by context length.

python -m tests.benchmarks.overhead

The models are tiny, so that hundreds of requests and long contexts are quick; the work outside
them is what any model would have.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.models import TinyModels, random_prompts
from tests.support.server import Server

OUTSIDE = ("scheduling", "detokenising", "transport")


def measure(server, prompts, tokens):
    """Milliseconds per round, of each phase outside the models."""
    before = server.stats()["time"]
    body = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0.7, "seed": 0}
    bodies = [body | {"prompt": prompts[start : start + 125]} for start in range(0, len(prompts), 125)]
    with ThreadPoolExecutor() as pool:
        for response in pool.map(lambda each: server.http.post("/v1/completions", json=each), bodies):
            response.raise_for_status()
    after = server.stats()["time"]
    rounds = after["decode_rounds"] - before["decode_rounds"]
    return [
        1e3 * (after["phase_seconds"][phase] - before["phase_seconds"][phase]) / rounds for phase in OUTSIDE
    ]


def main():
    with tempfile.TemporaryDirectory() as folder:
        tiny, shape = TinyModels(Path(folder)), {"max_position_embeddings": 8192}
        draft = {"model": tiny(noise=0.1, **shape), "num_speculative_tokens": 2}
        args = {
            "model": tiny(**shape),
            "kv_cache_tokens": 65536,
            "max_num_seqs": 256,
            "max_num_batched_tokens": 2048,
        }
        with Server(args | {"speculative_config": [draft, {"method": "suffix"}]}).ready() as server:
            print(
                f"{'requests':>9}{'context':>9}",
                *(f"{phase:>13}" for phase in OUTSIDE),
                "(ms per round, best of 2)",
            )
            for count, length in [(25, 8), (50, 8), (100, 8), (250, 8), (1, 500), (1, 1500), (1, 5000)]:
                prompts = random_prompts(count, length, length)
                best = min((measure(server, prompts, 100 if count > 1 else 300) for _ in range(2)), key=sum)
                print(f"{count:9}{length:9}", *(f"{milliseconds:13.2f}" for milliseconds in best))


if __name__ == "__main__":
    main()
