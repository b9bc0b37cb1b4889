"""The CPU time that `LLM.generate` takes in the caller's process, beside that of a bare aiohttp client.

python -m tests.benchmarks.python_client MODEL [--prompts 1000]
"""

import argparse
import asyncio
import time

import aiohttp

from outrider import LLM, SamplingParams

IN_FLIGHT = 256


async def bare(url, key, prompts):
    connector, headers = aiohttp.TCPConnector(limit=IN_FLIGHT), {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers) as http:

        async def ask(prompt):
            async with http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}) as response:
                return (await response.json())["choices"][0]["text"]

        return await asyncio.gather(*map(ask, prompts))


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=1000)
    options = parser.parse_args()
    prompts = [f"Prompt {number}" for number in range(options.prompts)]
    with LLM(options.model) as llm:
        ours = cpu_seconds(lambda: llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False))
        baseline = cpu_seconds(lambda: asyncio.run(bare(llm._server.url, llm._server.key, prompts)))
    print(f"LLM.generate: {ours:.2f} s of CPU. aiohttp alone: {baseline:.2f} s. Ratio: {ours / baseline:.2f}")


if __name__ == "__main__":
    main()
