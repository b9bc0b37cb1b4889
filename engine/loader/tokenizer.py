"""Loads a model's tokenizer with transformers, always as a fast tokenizer of the `tokenizers` library."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend

from engine.errors import ConfigError
from engine.loader import hub
from engine.loader.config import load_config, one_line
from engine.loader.gguf.model import find_gguf
from engine.loader.gguf.vocabulary import tokenizer_of

_USUAL_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(name: str, trust_remote_code: bool = False, source: str | None = None) -> Any:
    """`source` names another place to load the tokenizer from, which need not have a config."""
    name = source or name
    bare = source and not (find_gguf(name) or (hub.locate(name, hub.DESCRIPTION) / "config.json").exists())
    # The config is read first, since its error is the clearest if `name` is not a model.
    config = PreTrainedConfig() if bare else load_config(name, trust_remote_code)
    try:
        if gguf := find_gguf(name):
            return tokenizer_of(gguf)
        located = hub.locate(name, hub.DESCRIPTION + hub.CODE * trust_remote_code)
        with hub.without_byte_order_marks(located) as folder:
            tokenizer = _load(name, folder, config, trust_remote_code)
            tokenizer.chat_template = tokenizer.chat_template or _template_beside(name, folder)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"The tokenizer of {name!r} cannot be loaded: {one_line(error)}") from None
    return tokenizer


def _load(name: str, folder: Path, config: Any, trust_remote_code: bool) -> Any:
    if not any((folder / file).exists() for file in _USUAL_FILES):
        if file := _mistral_file(folder):
            return _from_mistral(file)
        if not any(folder.glob("*tiktoken*")):
            raise ConfigError(f"Model {name!r} has no tokenizer files.")
        if not trust_remote_code:  # A tiktoken file does not say how text is split.
            raise ConfigError(f"The tokenizer of {name!r} is defined by its own code. Set trust_remote_code.")
    own_code = trust_remote_code and any(folder.glob("*.py"))
    tokenizer = AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=own_code, mistral_format=False
    )
    if not isinstance(tokenizer, TokenizersBackend):
        converted = (folder / "tokenizer.json").exists()
        return TokenizersBackend.from_pretrained(folder) if converted else _from_tiktoken(name, tokenizer)
    settings = ("tokenizer.json", "vocab.json", "tokenizer_config.json")
    if not any((folder / file).exists() for file in settings):
        # SentencePiece's file does not say so, but a model that has a BOS token was trained to see it first.
        tokenizer.add_bos_token = tokenizer.bos_token is not None
    return tokenizer


def _mistral_file(folder: Path) -> Path | None:
    return max([*folder.glob("tekken.json"), *folder.glob("tokenizer.model.v*")], default=None)


def _from_mistral(file: Path) -> Any:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    if file.suffix == ".json":
        tokenizer = convert_tekken_tokenizer(str(file), chat_template="")
    else:
        with tempfile.TemporaryDirectory() as folder:  # transformers goes by the file's name
            shutil.copy(file, Path(folder, "tokenizer.model"))
            tokenizer = TokenizersBackend.from_pretrained(folder, legacy=False)
    tokenizer.add_bos_token = True
    return tokenizer


def _from_tiktoken(name: str, tokenizer: Any) -> Any:
    """Converts a remote-code tokenizer that wraps a tiktoken encoding, such as Kimi's."""
    from tiktoken import Encoding
    from transformers.convert_slow_tokenizer import TikTokenConverter

    encoding = next((each for each in vars(tokenizer).values() if isinstance(each, Encoding)), None)
    if encoding is None:
        raise ConfigError(
            f"The tokenizer of {name!r} ({type(tokenizer).__name__}) runs only in Python. "
            "Put a tokenizer.json beside the model."
        )
    special = sorted(encoding.special_tokens_set, key=encoding.encode_single_token)
    converter = TikTokenConverter(tokenizer.vocab_file, encoding._pat_str, extra_special_tokens=special)
    return TokenizersBackend(
        tokenizer_object=converter.converted(),
        chat_template=tokenizer.chat_template,
        **tokenizer.special_tokens_map,
    )


def _template_beside(name: str, folder: Path) -> str | None:
    """Finds a chat template in a multimodal processor's files, or derives it from Mistral's tokenizer."""
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text("utf-8")
    if (file := folder / "chat_template.json").exists():
        return hub.read_json(name, file).get("chat_template")
    if mistral := _mistral_file(folder):
        from mistral_common.integrations.chat_templates.chat_templates import (
            convert_tokenizer_to_chat_template,
        )

        return convert_tokenizer_to_chat_template(mistral)
    return None
