"""Multi-token prediction: a layer from the target's own checkpoint, or one from `outrider train`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from engine.contracts import Proposer
from engine.errors import ConfigError
from engine.model.spec import FINAL, DraftSpec, ModelSpec, Runtime
from proposers.heads.options import HeadOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TRAINED_FORMAT, TRAINED_VERSION, TRAINED_PREFIX = "outrider-mtp", 1, "mtp"


class MtpOptions(HeadOptions):
    method: Literal["mtp"] = "mtp"
    model: str = ""  # empty for the target's own

    @property
    def label(self) -> str:
        return super().label.removesuffix(":")

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.model import describe
        from engine.model.config import read_config

        name = self.model or target.name
        config = read_config(name)
        if config.get("format") == TRAINED_FORMAT:
            return self._describe_trained(config, target)
        if not (config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")):
            raise ConfigError(
                f"Model {name!r} has no MTP layer. `outrider train` makes one, to name as `model`."
            )
        whole = describe.describe(name, tokenizer)
        self.check_sizes(target, whole.width, config.get("vocab_size"), whole.layer_count)
        return self.fitted(
            replace(whole, layers=whole.layers[-1:], layer_count=1),
            target,
            [FINAL],
            prefix=f"model.layers.{whole.layer_count}",
        )

    def _describe_trained(self, config: dict[str, Any], target: ModelSpec) -> DraftSpec:
        from engine.model import describe

        if config.get("version") != TRAINED_VERSION:
            raise ConfigError(
                f"The head {self.model!r} has format version {config.get('version')}, "
                f"and this release reads version {TRAINED_VERSION}."
            )
        try:
            made_for, layer = config["target"], config["layer"]
            self.check_sizes(target, made_for["width"], made_for["vocab_size"], made_for["layers"])
        except (KeyError, TypeError) as error:
            raise ConfigError(f"The config of the head {self.model!r} is damaged: {error!r}") from None
        model = describe.describe_layers(self.model, layer, target)
        return self.fitted(model, target, [FINAL], prefix=TRAINED_PREFIX)

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.drafter import RecurrentDrafter
        from proposers.heads.mtp import MtpHead

        return RecurrentDrafter(MtpHead(spec, runtime), spec, runtime)
