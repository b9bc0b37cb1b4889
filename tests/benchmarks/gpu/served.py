"""A whole server with default settings on one GPU, measured over HTTP by `outrider bench`. It needs Ray.

python -m tests.benchmarks.gpu.served [--tiny]

The random pair of the `rounds` stage is written to a temporary folder, which takes 19 GB.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from engine.model.spec import Runtime
from engine.native.loading import ModelLoader
from tests.benchmarks.gpu.pair import AgreeingTensors
from tests.benchmarks.gpu.scales import DEVICE, SCALES
from tests.support.server import BIN, Server

PROMPTS_BY_CLIENTS = {1: 8, 8: 32, 32: 96, 128: 256}


def write_model(folder, scale, is_draft):
    spec = scale.draft if is_draft else scale.target
    attention, mlp = spec.kinds[:2]
    config = transformers.LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.width,
        intermediate_size=mlp.width,
        num_hidden_layers=spec.layer_count,
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        max_position_embeddings=scale.longest_contexts[0],
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {key: each.shape for key, each in transformers.LlamaForCausalLM(config).state_dict().items()}
    torch.manual_seed(int(is_draft))
    tensors = AgreeingTensors(spec, ModelLoader(spec, Runtime(DEVICE)), scale.draft.width, is_draft)
    save_file(
        {key: tensors.read(key, shape).cpu() for key, shape in shapes.items()}, folder / "model.safetensors"
    )
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(spec.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)
    return str(folder)


def bench(server, folder, scale, clients):
    chance, prompts = random.Random(clients), folder / "prompts.txt"
    tokens = (
        chance.choices(range(scale.target.vocab_size), k=scale.context)
        for _ in range(PROMPTS_BY_CLIENTS[clients])
    )
    prompts.write_text("".join(" ".join(f"w{n}" for n in own) + "\n" for own in tokens))
    print(f"\n{clients} at once:", flush=True)
    options = {"url": server.url, "prompts": prompts, "concurrency": clients}
    options |= {"max-tokens": scale.new_tokens, "temperature": scale.temperature}
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([BIN / "outrider", "bench", "--completions", "--ignore-eos", *flags], check=True)


def main(scale):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        target, draft = (write_model(folder / role, scale, role == "draft") for role in ("target", "draft"))
        torch.cuda.empty_cache()
        args, began = {"model": target, "speculative_config": {"model": draft}}, time.monotonic()
        with Server(args, RAY_OVERRIDE_RESOURCES="{}").ready() as server:
            print(f"The server was ready after {time.monotonic() - began:.0f} s.\n{server.console}")
            for clients in PROMPTS_BY_CLIENTS:
                bench(server, folder, scale, clients)
            subprocess.run([BIN / "outrider", "doctor", server.url], check=False)


if __name__ == "__main__":
    main(SCALES["tiny" if "--tiny" in sys.argv else "full"])
