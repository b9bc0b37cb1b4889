"""Parses a command line by vLLM's rules, which click lacks: dotted keys, several values, and --config."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

import click
import yaml

from app.config.vllm_arguments import COMMAND_ONLY, KNOWN, flag_of, is_switch, overlay, whole_number
from app.files.text import read_text
from engine.errors import ConfigError

SHORT = {
    **{"q": "quantization", "tp": "tensor_parallel_size", "sc": "speculative_config", "h": "help"},
    **{"pp": "pipeline_parallel_size", "ep": "enable_expert_parallel", "O": "optimization_level"},
    **{"cc": "compilation_config", "ac": "attention_config", "dc": "diffusion_config"},
    **{"dcp": "decode_context_parallel_size", "pcp": "prefill_context_parallel_size"},
    **{"n": "nnodes", "r": "node_rank", "asc": "api_server_count", "dp": "data_parallel_size"},
    **{"dpn": "data_parallel_rank", "dpr": "data_parallel_start_rank", "dpl": "data_parallel_size_local"},
    **{"dpa": "data_parallel_address", "dpp": "data_parallel_rpc_port", "dpb": "data_parallel_backend"},
    **{"dph": "data_parallel_hybrid_lb", "dpe": "data_parallel_external_lb"},
    "dpm": "data_parallel_multi_port_external_lb",
}
_LIST_FLAGS = {
    *("api_key", "served_model_name", "cudagraph_capture_sizes", "ignore_patterns", "masked_token_ids"),
    *("kv_cache_dtype_skip_layers", "cpu_offload_params", "offload_params", "lora_modules", "middleware"),
    *("lora_target_modules", "logits_processors", "allowed_media_domains", "collect_detailed_traces"),
    *("device_ids", "numa_bind_nodes", "numa_bind_cpus", "sleep_preserve_parameter_names"),
}
_STRING_FLAGS = {  # These values stay strings: a revision may be all digits.
    *("model", "served_model_name", "chat_template", "accelerator_type", "api_key", "host", "address"),
    *("revision", "code_revision", "tokenizer_revision", "tokenizer", "download_dir", "config"),
    *("ignore_patterns", "kv_cache_dtype_skip_layers", "name", "route_prefix"),
}


class VllmStyleCommand(click.Command):
    """Hands the flags in `click_options` to click, and all other flags to the command as `flags`."""

    click_options: tuple[str, ...] = ("address", "name")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if {"-h", "--help"} & set(args):
            return super().parse_args(ctx, ["--help"])
        flags = read_flags(args)
        own = [f"{flag_of(key)}={flags.pop(key)}" for key in self.click_options if key in flags]
        rest = super().parse_args(ctx, own)
        ctx.params["flags"] = flags
        return rest


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """Returns the flags as config keys. The positional argument is returned as `model`."""
    flags: dict[str, Any] = {}
    positional, groups = _grouped(words)
    for path, values in groups:
        name = path[0]
        if len(path) > 1:
            _put(flags, path, _nested_value(path, _required(path, values)[0]))
            positional += values[1:]
        elif name == "dry_run" or is_switch(name.removeprefix("no_")):
            stated = values.pop(0).lower() if values and values[0].lower() in ("true", "false") else "true"
            flags = overlay(flags, {name.removeprefix("no_"): (stated == "true") != name.startswith("no_")})
            positional += values
        elif name not in KNOWN | COMMAND_ONLY | {"name", "route_prefix", "gpu"}:
            flags[name] = True  # The flag is refused later. Its values may be secrets, so they are dropped.
        elif name == "hf_token":  # Without a value, this asks for the hub client's stored token.
            flags[name] = not values or values[0]
            positional += values[1:]
        elif name in _LIST_FLAGS:
            flags[name] = [flag_value(name, each) for each in _required(path, values)]
        else:
            _put(flags, path, flag_value(name, _required(path, values)[0]))
            positional += values[1:]
    if not (positional or flags.keys() & {"model", "config"}) and len(flags.get("served_model_name", ())) > 1:
        positional = [flags["served_model_name"].pop()]  # as in `--served-model-name NAME MODEL`
    if len(models := positional + ([flags["model"]] if "model" in flags else [])) > 1:
        raise ConfigError(f"There is more than one MODEL: {', '.join(map(repr, models))}.")
    flags |= {"model": models[0]} if models else {}
    return overlay(_from_file(str(flags.pop("config"))), flags) if "config" in flags else flags


def read_yaml(name: str) -> Any:
    text = read_text(Path(os.path.expanduser(name)))
    try:
        return _parse_yaml(text)
    except yaml.MarkedYAMLError as error:  # PyYAML's message quotes the line, and so maybe an API key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"The config file {name} cannot be read: line {line}: {error.problem}") from None
    except Exception as error:  # PyYAML lets through whatever a value's constructor raises
        raise ConfigError(f"The config file {name} cannot be read: {error}") from None


def _parse_yaml(text: str) -> Any:
    """Returns only JSON types, since Serve accepts no others. A date becomes a string."""
    return json.loads(json.dumps(yaml.safe_load(text), default=_as_text))


def _as_text(value: object) -> str:
    if not isinstance(value, date):
        raise TypeError(f"it has a value of the type {type(value).__name__}")
    return str(value)


def _grouped(words: Sequence[str]) -> tuple[list[str], list[tuple[list[str], list[str]]]]:
    """Returns the positional words, and each flag's dotted path with the words that follow the flag."""
    positional: list[str] = []
    groups: list[tuple[list[str], list[str]]] = []
    for index, word in enumerate(words):
        if word == "--":
            return [*positional, *words[index + 1 :]], groups
        word = re.sub(r"^-(O(?=\d)|q(?=\w))", r"-\1=", word)
        if flag := re.fullmatch(r"(--?)([A-Za-z][\w.+-]*)(?:=(.*))?", word, re.DOTALL):
            name, *keys = flag[2].split(".")
            name = SHORT.get(name, name) if flag[1] == "-" else name
            groups.append(([name.replace("-", "_"), *keys], [] if flag[3] is None else [flag[3]]))
        else:
            (groups[-1][1] if groups else positional).append(word)
    return positional, groups


def _required(path: list[str], values: list[str]) -> list[str]:
    if not values:
        flag = ".".join([flag_of(path[0]), *path[1:]])
        raise ConfigError(f"{flag} needs a value. One that begins with a dash is written {flag}=VALUE.")
    return values


def flag_value(name: str, text: str) -> Any:
    """Reads the text after a flag as JSON or YAML, unless the flag always takes a string."""
    if name in _STRING_FLAGS:
        return text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return _parse_yaml(text)
    except Exception as error:
        if text.lstrip().startswith(("{", "[")):
            raise ConfigError(f"{flag_of(name)} is not valid JSON: {error}") from None
        return text


def _nested_value(path: list[str], text: str) -> Any:
    if path[-1].endswith("+"):
        return text.split(",")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return whole_number(text)


def _put(flags: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        if not isinstance(flags := flags.setdefault(key, {}), dict):
            raise ConfigError(f"{flag_of(path[0])} has no key {path[-1]}, since {key} is not a mapping.")
    last = path[-1].removesuffix("+")
    earlier = flags.get(last)
    if isinstance(earlier, dict) and isinstance(value, dict):
        value = earlier | value
    flags[last] = earlier + value if last != path[-1] and isinstance(earlier, list) else value


def _from_file(path: str) -> dict[str, Any]:
    stated = read_yaml(path)
    if not isinstance(stated, dict):
        raise ConfigError(f"The config file {path} is not a mapping of flags to their values.")
    if "applications" in stated:
        raise ConfigError(f"{path} is a Serve config. Give it in place of MODEL, without --config.")
    flags: dict[str, Any] = {}
    for key, value in stated.items():
        name, *keys = str(key).split(".")
        name = name.replace("-", "_")
        is_json = isinstance(value, str) and value.startswith(("{", "["))
        _put(flags, [name, *keys], flag_value(name, value) if is_json else value)
    return flags
