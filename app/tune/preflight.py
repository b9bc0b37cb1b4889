"""Checks the target, the prompts and the candidates of `outrider tune` before any model is loaded."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from app.config.server import ServerConfig
from app.config.vllm_arguments import parse_server_config
from app.files.prompt import Prompt
from app.plan.plan import DeploymentPlan, make_plan, plan_to_start
from app.tune import candidates, hardware, traffic
from app.tune.candidates import Candidate
from app.tune.folder import changed_at
from app.tune.report import TuneReport
from engine.errors import ConfigError
from engine.loader.tokenizer import load_tokenizer
from engine.model.spec import CPU_CACHE_TOKENS, DraftSpec, Runtime
from engine.requests.request import Generation

_FEWEST_TO_LEARN = 32


@dataclass(frozen=True, slots=True)
class TuneSetup:
    """The checked inputs of a run."""

    args: dict[str, Any]  # the server's config, without `speculative_config`
    plan: DeploymentPlan
    runtime: Runtime  # the target's
    generations: list[Generation]
    candidates: list[Candidate]
    drafts: dict[str, DraftSpec]  # by `workers_key`
    searching: bool  # True for the default candidates, whose best model and best lookup are also combined.

    @property
    def hardware_name(self) -> str:
        return hardware.device_name(self.plan.resolved.hardware, self.plan.resolved.num_replicas)

    @property
    def identity(self) -> str:
        """The key of the work folder: everything that decides the answers and the target's speed."""
        config = self.plan.config.model_copy(update={"allowed_origins": ["*"]})
        asked = [
            (g.prompt, g.max_tokens, replace(g.sampling, stop_token_ids=frozenset()))
            for g in self.generations
        ]
        model = config.model_dump_json(), changed_at(config.model)
        key = repr((model, replace(self.runtime, footprint=None), asked, platform.node(), self.hardware_name))
        # Version 1 of the folder has these spellings, and the origins above.
        return key.replace(" footprint=None,", "").replace(" aux_layers=", " taps=")


def prepare(
    args: dict[str, Any],
    prompts: Sequence[Prompt],
    fields: dict[str, Any],
    completions: bool,
    given: Sequence[Candidate],
    searching: bool,
    report: TuneReport,
) -> TuneSetup:
    """`fields` go into every request's body. Candidates that cannot run are noted in the report."""
    plan = _native_plan(parse_server_config(args))
    config, resolved = plan.config, plan.resolved
    runtime, spec = hardware.placed(resolved.runtime, resolved.hardware, resolved), resolved.spec
    cache = resolved.runtime.kv_cache_tokens or CPU_CACHE_TOKENS
    auto_cache = runtime.device == "cuda" and not config.kv_cache_tokens  # A server would size it by memory.
    context = spec.max_model_len if auto_cache else min(spec.max_model_len, cache)
    generations = traffic.generations(plan, prompts, fields, completions, context)
    if auto_cache:
        cache = max(CPU_CACHE_TOKENS, 2 * max(len(g.prompt) + (g.max_tokens or 0) for g in generations))

    tokenizer = load_tokenizer(config.source, False, config.tokenizer_source)
    offered = [*given, *candidates.default_candidates(args, tokenizer)] if searching else list(given)
    usable, drafts = dict[str, Candidate](), dict[str, DraftSpec]()
    for candidate in offered:
        asked_for = candidate in given
        try:
            described = candidate.describe(spec, tokenizer)
            if not asked_for and candidate.options[0].method == "draft_model":
                candidates.check_size(next(iter(described.values())).model, spec)
        except (ConfigError, OSError) as error:
            (report.failed if asked_for else report.skipped).append((candidate, str(error)))
        else:
            usable.setdefault(candidate.key, candidate)
            drafts |= described
    if not usable:
        raise ConfigError(no_candidate(report))
    aux_layers = tuple(sorted({aux_layer for draft in drafts.values() for aux_layer in draft.aux_layers}))
    runtime = replace(runtime, kv_cache_tokens=cache, aux_layers=aux_layers)
    return TuneSetup(args, plan, runtime, generations, list(usable.values()), drafts, searching)


def prepare_learning(
    setup: TuneSetup, prompts: Sequence[Prompt], fields: dict[str, Any], completions: bool
) -> list[Generation]:
    """Returns the requests to learn from. `prompts` are the file's, without those of the ranking."""
    if all(candidate.learner is None for candidate in setup.candidates):
        raise ConfigError("--learn needs a draft model or an MTP head among the candidates.")
    if len(prompts) < _FEWEST_TO_LEARN:
        raise ConfigError(
            f"--learn needs at least {_FEWEST_TO_LEARN} different prompts besides those that are ranked on, "
            f"and the file has {len(prompts)}."
        )
    context = min(setup.plan.resolved.spec.max_model_len, setup.runtime.kv_cache_tokens or CPU_CACHE_TOKENS)
    return traffic.generations(setup.plan, prompts, fields, completions, context)


def no_candidate(report: TuneReport) -> str:
    return "No candidate can run." + "".join(f"\n  {each.name}: {cause}" for each, cause in report.failed)


def _native_plan(config: ServerConfig) -> DeploymentPlan:
    if config.tensor_parallel_size > 1:
        raise ConfigError(
            "tune runs the target on one device, and so cannot take tensor_parallel_size "
            f"{config.tensor_parallel_size}. Serve the candidates, and compare them with `outrider bench`."
        )
    if (plan := make_plan(config)).resolved.vllm:
        raise ConfigError(
            f"tune runs only the native backend. {plan.reason or 'The backend is vllm.'} "
            "Serve the candidates, and compare them with `outrider bench`."
        )
    return plan_to_start(config)  # This also checks that the weights exist.
