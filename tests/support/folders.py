"""Model folders that have a config and a tokenizer but no weights, and dry runs on them."""

import json
from pathlib import Path

import mistral_common
import transformers
from click.testing import CliRunner

from app.cli.main import main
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


def _serve_dry(model, flags):
    arguments = ["serve", model, "--dry-run"]
    for key, value in flags.items():
        flag = "--" + key.replace("_", "-")
        arguments += [flag] if value is True else [flag, json.dumps(value)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def dry_run(model, **flags):
    """The plan that `outrider serve --dry-run` prints."""
    result = _serve_dry(model, flags)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(model, **flags):
    """The one line with which a dry run fails."""
    result = _serve_dry(model, flags)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    return result.stderr.splitlines()[-1]
