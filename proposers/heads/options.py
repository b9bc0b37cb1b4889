"""The settings that heads have in common, and the checks that a head fits its target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from engine.errors import ConfigError
from engine.model.spec import DraftSpec, ModelSpec, Runtime
from proposers.options import WorkerOptions

_COLOCATED_CACHE_TOKENS = 65536  # on a GPU, whose free memory is for the target


def padded_vocab_size(target: ModelSpec) -> int:
    from engine.model.config import read_config

    config = read_config(target.name)
    return int(config.get("text_config", config).get("vocab_size", target.vocab_size))


class HeadOptions(WorkerOptions):
    colocate: bool = False
    draft_ahead: Literal[False, "auto"] = False  # its next input is the target's output

    @property
    def colocated(self) -> bool:
        return self.colocate

    def runtime(self, target: Runtime, replicas: int = 1) -> Runtime:
        runtime = super().runtime(target, replicas)
        if self.colocate and not runtime.kv_cache_tokens:
            return replace(runtime, kv_cache_tokens=_COLOCATED_CACHE_TOKENS)
        return runtime

    def fitted(self, model: ModelSpec, target: ModelSpec, taps: Sequence[int], **settings: Any) -> DraftSpec:
        length = min(target.max_model_len, self.max_model_len or target.max_model_len)
        return DraftSpec(replace(model, max_model_len=length), target, tuple(taps), settings)

    def misfit(self, target: ModelSpec, what: str) -> ConfigError:
        return ConfigError(
            f"The {self.method} head {self.model!r} does not fit the target {target.name!r}: {what}."
        )

    def check_sizes(self, target: ModelSpec, width: Any, vocab_size: Any, layers: Any = None) -> None:
        """None is a size that the head does not state."""
        padded = padded_vocab_size(target)
        if width not in (None, target.width):
            raise self.misfit(
                target, f"it reads states of width {width}, and the target's are {target.width}"
            )
        if vocab_size not in (None, *range(target.vocab_size, padded + 1)):
            raise self.misfit(target, f"its vocabulary has {vocab_size} tokens, and the target's {padded}")
        if layers not in (None, target.layer_count):
            raise self.misfit(
                target, f"it was made for {layers} layers, and the target has {target.layer_count}"
            )

    def check_taps(self, target: ModelSpec, taps: Sequence[int]) -> None:
        if outside := [tap for tap in taps if not 0 <= tap <= target.layer_count]:
            raise self.misfit(
                target,
                f"it reads the state after {outside[0]} layers, and the target has {target.layer_count}",
            )

    def refuse_variants(self, config: Mapping[str, Any], usual: Mapping[str, Any]) -> None:
        """A variant that is run as if it were the usual kind guesses badly, and says nothing."""
        for key, value in usual.items():
            if config.get(key) not in (None, value):
                raise ConfigError(
                    f"The {self.method} head {self.model!r} sets {key}, which is not supported."
                )
