"""Lets drafts share the target's GPUs in a cluster that has no others for them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from deployments import internals, placement
from deployments.blueprint import Blueprint
from engine.model.spec import ModelSpec
from proposers.options import Hardware, ProposerOptions, WorkerOptions

Options = TypeVar("Options", bound=ProposerOptions)

# Of a GPU, for drafts. Even a tiny one needs room for CUDA itself, its graphs and its cache.
_LEAST_SHARE, _MOST_SHARE = 0.15, 0.5


def chosen_fraction(options: object) -> bool:
    """Whether the user has said how much of a GPU it gets, which is then never changed."""
    return isinstance(options, Hardware) and "gpu_fraction" in options.model_fields_set


def share_gpus(blueprint: Blueprint, target_chosen: bool) -> Blueprint:
    """Divides each rank's GPU by the sizes of the models, if the ranks alone would take every GPU."""
    ranks = blueprint.num_replicas * blueprint.tensor_parallel_size
    drafts = [(options, spec) for options, spec in blueprint.drafts if _may_share(options)]
    if not drafts or "GPU" not in placement.bundle(blueprint.hardware):
        return blueprint
    if internals.most_resources().get("GPU", 0) != ranks:
        return blueprint
    drafting = sum(options.actors * _weights(spec.model) for options, spec in drafts)
    share = drafting / (drafting + _weights(blueprint.spec) / blueprint.tensor_parallel_size)
    spare = round(min(max(share, _LEAST_SHARE), _MOST_SHARE), 2)
    spare = round(1 - blueprint.hardware.gpu_fraction, 4) if target_chosen else spare
    hardware = blueprint.hardware.model_copy(update={"gpu_fraction": round(1 - spare, 4)})
    shared = replace(blueprint, hardware=hardware, spare_gpu=spare)
    options, specs = zip(*blueprint.drafts, strict=True)
    return replace(shared, drafts=tuple(zip(fit_drafts(options, shared), specs, strict=True)))


def fit_drafts(proposers: Sequence[Options], blueprint: Blueprint) -> list[Options]:
    """Gives each worker that may share an equal part of what the target has left."""
    workers = sum(each.actors for each in proposers if isinstance(each, WorkerOptions) and _may_share(each))
    if not (blueprint.spare_gpu and workers):
        return list(proposers)
    per_gpu = math.ceil(workers / (blueprint.num_replicas * blueprint.tensor_parallel_size))
    part = {"gpu_fraction": math.floor(1000 * blueprint.spare_gpu / per_gpu) / 1000}
    return [each.model_copy(update=part) if _may_share(each) else each for each in proposers]


def _may_share(options: ProposerOptions) -> bool:
    return (
        isinstance(options, WorkerOptions)
        and options.actors > 0
        and options.device != "cpu"
        and not chosen_fraction(options)
    )


def _weights(spec: ModelSpec) -> float:
    """Roughly, from the sizes that are known of any model on any backend."""
    return (12 * spec.layer_count * spec.width + spec.vocab_size) * spec.width
