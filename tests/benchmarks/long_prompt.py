"""What a 4,000-token prompt does to another stream, and what sending it again saves.

python -m tests.benchmarks.long_prompt URL [max_num_batched_tokens]
"""

import math
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx

LENGTH = 4000


def main(url, chunk=512):
    prompt = [random.randrange(100, 10000) for _ in range(LENGTH)]

    def first_token_seconds():
        began = time.perf_counter()
        httpx.post(
            f"{url}/v1/completions", json={"prompt": prompt, "max_tokens": 1}, timeout=900
        ).raise_for_status()
        return time.perf_counter() - began

    other = {
        "prompt": "Once upon a time",
        "max_tokens": 2000,
        "ignore_eos": True,
        "stream": True,
        "logprobs": 0,
    }
    with (
        httpx.stream("POST", f"{url}/v1/completions", json=other, timeout=900) as response,
        ThreadPoolExecutor(1) as pool,
    ):
        arrivals = (time.perf_counter() for line in response.iter_lines() if line)
        times = [next(arrivals) for _ in range(5)]
        cold = pool.submit(first_token_seconds)
        while not cold.done():
            times.append(next(arrivals))
    one_chunk, gap = cold.result() / math.ceil(LENGTH / int(chunk)), max(b - a for a, b in pairwise(times))
    again = first_token_seconds()
    print(f"mean chunk {one_chunk:.2f} s, longest gap {gap:.2f} s: {gap / one_chunk:.2f}x")
    print(f"first token {cold.result():.2f} s, again {again:.2f} s: {cold.result() / again:.0f}x sooner")


if __name__ == "__main__":
    main(*sys.argv[1:])
