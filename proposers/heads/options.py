"""The options that all heads share, and the checks that a head fits its target."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from engine.errors import ConfigError
from engine.model.spec import DraftSpec, ModelSpec
from proposers.options import ColocatableOptions


def padded_vocab_size(target: ModelSpec) -> int:
    from engine.loader.config import load_config, text_config

    return int(getattr(text_config(load_config(target.name)), "vocab_size", target.vocab_size))


def output_settings(merged: Mapping[str, Any]) -> dict[str, Any]:
    """What the config of an EAGLE-3 or DFlash head says of its output layer."""
    reduced = merged.get("draft_vocab_size")
    return {
        "reduced": None if reduced == merged.get("vocab_size") else reduced,
        "logit_scale": merged.get("logit_scale") or merged.get("output_multiplier") or 1.0,
    }


class HeadOptions(ColocatableOptions):
    """The options of a head: a drafter, such as EAGLE-3 or MTP, that takes the target's hidden states."""

    draft_ahead: Literal[False, "auto"] = False  # A head's next input is the target's output.

    def draft_spec(
        self, model: ModelSpec, target: ModelSpec, aux_layers: Sequence[int], **settings: Any
    ) -> DraftSpec:
        length = min(target.max_model_len, self.max_model_len or target.max_model_len)
        return DraftSpec(replace(model, max_model_len=length), target, tuple(aux_layers), settings)

    def read_config(self) -> dict[str, Any]:
        from engine.loader.config import read_config

        config = read_config(self.model)
        if (kind := named_head(config)) and not self.method.endswith(kind[1]):
            raise ConfigError(
                f"{self.model!r} is {kind[0]}. Set `method: {kind[1]}` in its speculative_config."
            )
        return config

    def error(self, what: str) -> ConfigError:
        return ConfigError(f"The {self.method} head {self.model!r} {what}.")

    def mismatch(self, target: ModelSpec, what: str) -> ConfigError:
        return ConfigError(
            f"The {self.method} head {self.model!r} does not fit the target {target.name!r}: {what}."
        )

    def check_sizes(self, target: ModelSpec, width: Any, vocab_size: Any, layers: Any = None) -> None:
        """Raises ConfigError if a size differs from the target's. None means that the config omits it."""
        padded = padded_vocab_size(target)
        if width not in (None, target.width):
            raise self.mismatch(
                target, f"it reads states of width {width}, and the target's are {target.width}"
            )
        if vocab_size not in (None, *range(target.vocab_size, padded + 1)):
            raise self.mismatch(target, f"its vocabulary has {vocab_size} tokens, and the target's {padded}")
        if layers not in (None, target.layer_count):
            raise self.mismatch(
                target, f"it was made for {layers} layers, and the target has {target.layer_count}"
            )

    def aux_layers(self, target: ModelSpec, ids: Any, key: str, outputs: bool) -> list[int]:
        """Validates the layer `ids` under the config's `key`. `outputs` means their outputs, not inputs."""
        if not ids:
            raise ConfigError(f"The config of the {self.method} head {self.model!r} lacks {key}.")
        if not isinstance(ids, list) or any(type(layer) is not int for layer in ids):
            raise self.error(f"has {ids!r} as its {key}, which is not a list of layers")
        aux_layers = sorted(layer + outputs for layer in ids)
        if outside := [layer for layer in aux_layers if not 0 <= layer <= target.layer_count]:
            raise self.mismatch(
                target,
                f"it reads the state after {outside[0]} layers, and the target has {target.layer_count}",
            )
        return aux_layers

    def refuse_variants(self, config: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
        """Refuses an unsupported variant, which would otherwise run with poor acceptance and no error."""
        for key, value in supported.items():
            if config.get(key) not in (None, value):
                raise self.error(f"sets {key} to {config[key]!r}, which is not supported")


def is_assistant(config: Mapping[str, Any]) -> bool:
    return (named_head(config) or ("", ""))[1] == "mtp"


def named_head(config: Mapping[str, Any]) -> tuple[str, str] | None:
    """The name and the method of a DSpark head, a DFlash 2 head or an assistant, if this is its config."""
    merged = {**config, **(config.get("dflash_config") or {})}
    names = ("architectures", "model_type", "speculators_model_type", "projector_type")
    said = " ".join(str(merged.get(key)) for key in names).lower()
    if "dspark" in said:
        return "a DSpark head", "dspark"
    if "dflash2" in said or merged.get("selector_rank"):
        return "a DFlash 2 head", "dflash"
    return ("Gemma 4's assistant", "mtp") if re.search(r"gemma4\w*assistant", said) else None
