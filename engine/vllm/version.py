"""Checks for the one version of vLLM whose private APIs `internals/` is written for."""

from importlib import metadata

from engine.errors import ConfigError

VERSION = "0.35.0"


def check_version() -> None:
    try:
        found = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise ConfigError(f"backend: vllm needs vLLM {VERSION}. Install Outrider's `vllm` extra.") from None
    if found.partition("+")[0] != VERSION:
        raise ConfigError(
            f"backend: vllm needs exactly vLLM {VERSION}, whose private parts it uses, but "
            f"{found} is installed."
        )
