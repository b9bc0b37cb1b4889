"""Model folders that have a config and a tokenizer, but no weights."""

import json
from pathlib import Path

import mistral_common
import transformers

from tests.support.models import byte_tokenizer, shared_data

MISTRAL_DATA = Path(mistral_common.__file__).parent / "data"  # real tokenizers, which that package ships
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}


def folder_of(folder, config, tokenizer=True, **files):
    """Each of `files` is written as JSON, under its name with `.json` added."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in ({"config": config} | files).items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    if tokenizer:
        fast = transformers.TokenizersBackend(tokenizer_object=byte_tokenizer(), eos_token="</s>")
        fast.save_pretrained(folder)
    return str(folder)


def published(kind, name):
    """The config of a real `model` or `head`."""
    return json.loads(shared_data(f"{kind}_configs/{name}.json").read_text())
