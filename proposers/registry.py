"""Every method that `speculative_config` can name. None of these imports loads torch."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from engine.logs import logger
from proposers.dflash import DFlashOptions
from proposers.draft_model import DraftModelOptions
from proposers.dspark import DSparkOptions
from proposers.eagle3 import Eagle3Options
from proposers.infer_method import with_method
from proposers.medusa import MedusaOptions
from proposers.mtp import MtpOptions
from proposers.ngram import NgramOptions
from proposers.options import LearningOptions, ProposerOptions, Settings, WorkerOptions
from proposers.suffix import SuffixOptions
from proposers.vllm_speculators import SpeculatorOptions, has_many_variants

_MODELS = WorkerOptions | SpeculatorOptions
_VLLM_KEYS = SpeculatorOptions.model_fields.keys() | {"parallel_drafting"}


def _choose_backend(entry: Any, by_method: ValidatorFunctionWrapHandler) -> Any:
    """Picks vLLM's options class or ours, since some methods exist in both."""
    if isinstance(entry, SpeculatorOptions) or (isinstance(entry, dict) and "backend" in entry):
        return SpeculatorOptions.model_validate(entry)
    try:
        return by_method(entry)
    except ValidationError:
        # An entry with keys that only vLLM knows, or with no model of its own, is meant for vLLM.
        if isinstance(entry, dict) and entry.keys() <= _VLLM_KEYS and has_many_variants(entry):
            return SpeculatorOptions.model_validate(entry)
        raise


AnyOptions = Annotated[
    DraftModelOptions
    | NgramOptions
    | SuffixOptions
    | MtpOptions
    | Eagle3Options
    | MedusaOptions
    | DFlashOptions
    | DSparkOptions,
    Field(discriminator="method"),
    WrapValidator(_choose_backend),
]


def _as_list(value: Any) -> Any:
    entries = [] if value is None else value if isinstance(value, list) else [value]
    return list(map(with_method, entries))


def _check_together(proposers: list[ProposerOptions]) -> list[ProposerOptions]:
    labels = [options.label for options in proposers]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(f"two proposers are called {repeated[0]!r}; give each a name")
    if sum(options.share or 0 for options in proposers) > 1 + 1e-9:
        raise ValueError("the shares add up to more than 1")
    folders = [o.learn.folder for o in proposers if isinstance(o, LearningOptions) and o.learn]
    if len(set(folders)) < len(folders):
        raise ValueError("two proposers learn into the same folder; give each its own")
    if sum(isinstance(options, SpeculatorOptions) for options in proposers) > 1:
        raise ValueError("vLLM can run only one speculator of its own")
    return proposers


SpeculativeConfig = Annotated[list[AnyOptions], BeforeValidator(_as_list), AfterValidator(_check_together)]


class _LiveConfig(Settings):
    speculative_config: SpeculativeConfig


def parse_live_config(config: Any) -> list[ProposerOptions]:
    return list(_LiveConfig.parse(config).speculative_config)


def share_ranges(proposers: Sequence[ProposerOptions]) -> list[tuple[float, float]]:
    """For each proposer, a range in [0, 1). It serves the requests whose random draw falls in that range.

    Models divide the requests among themselves, and so do lookups. Within each kind, shares do not overlap,
    and a proposer with no share serves the requests that the others leave.
    """
    ranges = {}
    for kind, is_model in (("draft model", True), ("lookup", False)):
        rivals = {i: o.share for i, o in enumerate(proposers) if isinstance(o, _MODELS) == is_model}
        taken, own = 0.0, dict[int, tuple[float, float]]()
        for index, share in rivals.items():
            if share is not None:
                own[index], taken = (taken, taken + share), taken + share
        if rivals and len(own) == len(rivals) and taken < 1 - 1e-9:
            _report_gap(kind, 1 - taken)
        for index in rivals:  # Models fill the range from 0, and lookups from 1.
            start, end = own.get(index, (taken, 1.0))
            ranges[index] = (start, end) if is_model else (1 - end, 1 - start)
    return [ranges[index] for index in range(len(proposers))]


@functools.lru_cache(2)  # This warns once, although a worker's restart applies the same config again.
def _report_gap(kind: str, gap: float) -> None:
    message = "The shares leave %.3g%% of requests without a %s. One with no share would take them."
    logger.warning(message, 100 * gap, kind)
