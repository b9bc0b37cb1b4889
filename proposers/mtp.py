"""The `mtp` method: a multi-token prediction layer, a head from `outrider train`, or an assistant."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from engine.contracts import Proposer
from engine.errors import ConfigError
from engine.model.spec import FINAL, DraftSpec, ModelSpec, Runtime
from proposers.heads.options import HeadOptions, is_assistant, padded_vocab_size
from proposers.options import LearningOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TRAINED_FORMAT, TRAINED_VERSION, TRAINED_PREFIX = "outrider-mtp", 1, "mtp"


class MtpOptions(HeadOptions, LearningOptions):
    method: Literal["mtp", "gemma4_mtp"] = "mtp"
    model: str = ""  # Empty means the MTP layer in the target's own checkpoint.

    @property
    def label(self) -> str:
        return super().label.removesuffix(":")

    def describe(self, target: ModelSpec, tokenizer: "PreTrainedTokenizerBase") -> DraftSpec:
        from engine.native import describe

        if self.model and (config := self.read_config()).get("format") == TRAINED_FORMAT:
            return self._describe_trained(config, target)
        if self.model and is_assistant(config):
            return self._describe_assistant(config, target)
        if self.method == "gemma4_mtp":
            raise self.error("is not Gemma 4's assistant, which its model must name")
        whole, mtp = describe.describe_mtp(self.model or target.name, tokenizer, target.max_model_len)
        self.check_sizes(target, whole.width, padded_vocab_size(whole), whole.layer_count)
        model = replace(whole, layers=(mtp.layer,), layer_count=1)
        return self.draft_spec(model, target, [FINAL], names=mtp.names)

    def _describe_trained(self, config: dict[str, Any], target: ModelSpec) -> DraftSpec:
        from engine.model.families.deepseek_v3 import mtp_names
        from engine.native import describe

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
        model = replace(model, logit_cap=made_for.get("logit_cap", 0.0))
        return self.draft_spec(model, target, [FINAL], names=mtp_names(TRAINED_PREFIX))

    def _describe_assistant(self, config: dict[str, Any], target: ModelSpec) -> DraftSpec:
        from engine.native import describe

        model, whole, sources = describe.describe_assistant(self.model, target)
        self.check_sizes(target, config.get("backbone_hidden_size"), padded_vocab_size(model))
        clusters = config.get("num_centroids", 2048) if config.get("use_ordered_embeddings") else 0
        kept = config.get("centroid_intermediate_top_k", 32)
        if clusters and (padded_vocab_size(model) % clusters or not 0 < kept <= clusters):
            raise self.error(f"cannot keep {kept} of {clusters} equal clusters of its vocabulary")
        return self.draft_spec(
            model, target, [*sources, FINAL], target_norms=whole.norms, clusters=clusters, kept_clusters=kept
        )

    def build(self, spec: DraftSpec, runtime: Runtime) -> Proposer:
        from proposers.heads.assistant import AssistantHead
        from proposers.heads.drafter import AssistantDrafter, AutoregressiveDrafter
        from proposers.heads.mtp import MtpHead

        if "clusters" in spec.settings:
            return AssistantDrafter(AssistantHead(spec, runtime), spec, runtime)
        return AutoregressiveDrafter(MtpHead(spec, runtime), spec, runtime)
