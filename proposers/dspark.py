"""The `dspark` method: DFlash's block, in which each guess is then corrected by the token before it."""

from typing import Any, ClassVar, Literal

from proposers.dflash import BlockHeadOptions
from proposers.options import Count

_SUPPORTED = {
    "speculators_model_type": "dspark",
    "projector_type": "dspark",
    "markov_head_type": "vanilla",
    "attention_mode": "gqa",
}
# The head's own layers are Qwen3's, which the speculators library may also label as Llama's.
_LAYERS, _SPECULATORS_LAYERS = ("qwen3",), ("qwen3", "llama")


class DSparkOptions(BlockHeadOptions):
    _architectures: ClassVar[tuple[str, ...]] = ("DSparkDraftModel", "Qwen3DSparkModel", "DSparkSpeculator")
    _supported: ClassVar[dict[str, Any]] = _SUPPORTED

    method: Literal["dspark"] = "dspark"
    dspark_draft_topk: Count | None = (
        None  # If set, only this many of a position's best tokens are corrected.
    )

    def _block_settings(self, merged: dict[str, Any], speculators: bool) -> dict[str, Any]:
        if merged.get("model_type") not in (_SPECULATORS_LAYERS if speculators else _LAYERS):
            raise self.error(f"has layers of model_type {merged.get('model_type')}, and not Qwen3's")
        vocab = merged.get("draft_vocab_size") or merged.get("vocab_size") or 1
        if top_k := self.dspark_draft_topk or merged.get("dspark_draft_topk"):
            self._whole_number({"dspark_draft_topk": top_k}, "dspark_draft_topk", 1, vocab)
        return {
            "from_anchor": bool(merged.get("sample_from_anchor", not speculators)),
            "markov_rank": self._whole_number(merged, "markov_rank", 1, vocab),
            "top_k": top_k,
        }
