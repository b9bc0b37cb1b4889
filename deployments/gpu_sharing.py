"""Lets drafts share the target's GPUs when the cluster has no others, and keeps ranks on separate GPUs.

Two processes on one GPU can only take turns, so such a draft runs inside the target's first rank if it can.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from deployments import internals, placement
from deployments.resolved import ResolvedConfig
from engine.errors import ConfigError
from engine.model.spec import ModelSpec
from proposers.options import ColocatableOptions, Hardware, ProposerOptions, WorkerOptions

Options = TypeVar("Options", bound=ProposerOptions)

# The share of a GPU that drafts get. Even a tiny draft needs room for CUDA, its graphs and its KV cache.
_LEAST_SHARE, _MOST_SHARE = 0.15, 0.5
# Ray packs fractions onto as few GPUs as it can, and cannot be told to spread them within a node.
# No GPU has room for two reservations of more than half.
_OVER_HALF, _UNDER_HALF = 0.501, 0.499


def sets_gpu_fraction(options: object) -> bool:
    """Whether the user has set `gpu_fraction`, which automatic sharing then does not override."""
    return isinstance(options, Hardware) and "gpu_fraction" in options.model_fields_set


def rank_reservation(resolved: ResolvedConfig) -> Hardware:
    """What a rank reserves in Ray. Its memory use still follows the configured `gpu_fraction`.

    NCCL refuses two ranks of one group on the same GPU.
    """
    hardware = resolved.hardware
    if resolved.tensor_parallel_size == 1 or hardware.gpu_fraction >= _OVER_HALF:
        return hardware
    return hardware.model_copy(update={"gpu_fraction": _OVER_HALF})


def share_gpus(resolved: ResolvedConfig, target_is_explicit: bool) -> ResolvedConfig:
    """Sets the GPU fractions. Raises ConfigError if ranks would share a GPU, or a draft has no room."""
    resolved = _divide(resolved, target_is_explicit)
    fitted = fit_drafts([options for options, _ in resolved.drafts], resolved)
    drafts = tuple((options, spec) for options, (_, spec) in zip(fitted, resolved.drafts, strict=True))
    resolved = replace(resolved, drafts=drafts)
    if _reserves_extra(resolved):
        _check_apart(resolved)
    return resolved


def _divide(resolved: ResolvedConfig, target_is_explicit: bool) -> ResolvedConfig:
    """Divides each rank's GPU by the sizes of the models, if the ranks alone would take every GPU."""
    ranks = resolved.num_replicas * resolved.tensor_parallel_size
    drafts = [(options, spec) for options, spec in resolved.drafts if _may_share(options)]
    if not drafts or "GPU" not in placement.bundle(resolved.hardware):
        return resolved
    if internals.most_resources().get("GPU", 0) != ranks:
        return resolved
    drafting = sum(options.actors * _num_params(spec.model) for options, spec in drafts)
    share = drafting / (drafting + _num_params(resolved.spec) / resolved.tensor_parallel_size)
    if not target_is_explicit:
        spare = min(round(max(share, _LEAST_SHARE), 2), _MOST_SHARE if ranks == 1 else _UNDER_HALF)
        hardware = resolved.hardware.model_copy(update={"gpu_fraction": round(1 - spare, 4)})
        resolved = replace(resolved, hardware=hardware)
    return replace(resolved, spare_gpu=round(1 - rank_reservation(resolved).gpu_fraction, 4))


def fit_drafts(proposers: Sequence[Options], resolved: ResolvedConfig) -> list[Options]:
    """Gives each draft that may share a GPU an equal part of what the target has left."""
    if _reserves_extra(resolved):  # A draft that asks for half of a GPU must still fit beside a rank.
        half = {"gpu_fraction": _UNDER_HALF}
        proposers = [each.model_copy(update=half) if _takes_half(each) else each for each in proposers]
    sharing = [each for each in proposers if isinstance(each, WorkerOptions) and _may_share(each)]
    if not (resolved.spare_gpu and sharing):
        return list(proposers)
    workers = sum(each.actors for each in sharing if not _moves_inside(each))
    per_gpu = math.ceil(workers / (resolved.num_replicas * resolved.tensor_parallel_size))
    parts = per_gpu + sum(map(_moves_inside, sharing))
    part = {"gpu_fraction": math.floor(1000 * resolved.spare_gpu / parts) / 1000}
    return [
        each.model_copy(update=part | {"colocate": True} if _moves_inside(each) else part)
        if _may_share(each)
        else each
        for each in proposers
    ]


def _moves_inside(options: ProposerOptions) -> bool:
    """Whether `colocate: auto` applies. A setting that only a worker of its own can honour rules it out."""
    return (
        isinstance(options, ColocatableOptions)
        and options.colocate == "auto"
        and options.num_workers == 1
        and options.draft_ahead is not True
        and not (options.resources or options.accelerator_type or options.cpu_cores)
    )


def _reserves_extra(resolved: ResolvedConfig) -> bool:
    return rank_reservation(resolved) != resolved.hardware and "GPU" in placement.bundle(resolved.hardware)


def _takes_half(options: ProposerOptions) -> bool:
    return (
        isinstance(options, WorkerOptions)
        and options.actors > 0
        and _UNDER_HALF < options.gpu_fraction <= 0.5
    )


def _check_apart(resolved: ResolvedConfig) -> None:
    """Refuses too few GPUs for one rank each. The sum of fractions may fit while Ray waits forever."""
    (_, ranks, _), *others = resolved.demands(options for options, _ in resolved.drafts)
    large = sum(count for _, count, each in others if placement.bundle(each).get("GPU", 0) > 0.5)
    gpus = internals.most_resources().get("GPU", 0)
    if 0 < gpus < ranks + large:
        beside = f", and {large} for workers that take more than half of one" if large else ""
        raise ConfigError(
            "With tensor_parallel_size above 1, each rank needs a GPU that has no other rank, whatever "
            f"gpu_fraction is. That takes {ranks} GPUs{beside}, but the cluster has {gpus:g}."
        )
    placement.check_fit([("the target", ranks, rank_reservation(resolved)), *others])


def _may_share(options: ProposerOptions) -> bool:
    return (
        isinstance(options, WorkerOptions)
        and options.actors > 0
        and options.device != "cpu"
        and not sets_gpu_fraction(options)
    )


def _num_params(spec: ModelSpec) -> float:
    """Estimates the parameter count from the sizes that every backend knows."""
    return (12 * spec.layer_count * spec.width + spec.vocab_size) * spec.width
