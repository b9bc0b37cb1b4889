"""Processes a round's outputs during the next pass: text, statistics and the controller's estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from engine.controller.attribution import RoundAttribution
from engine.controller.controller import Controller
from engine.controller.decisions import RoundDecisions
from engine.controller.proposer_handle import ProposerHandle
from engine.controller.timing import MeasuredRound, Phases, TimingEstimator
from engine.messages import Proposal, StepResult, Verdict
from engine.requests.request import Output, Request
from engine.rounds.output_pacing import OutputPacer
from engine.rounds.stats_recorder import StatsRecorder


@dataclass(slots=True)
class Round:
    """The decisions, proposals, result and timings of one round, which are filled in as the round goes."""

    began: float
    decisions: RoundDecisions
    proposals: dict[ProposerHandle, Proposal] = field(default_factory=dict)
    lookup_seconds: float = 0.0  # in the router's own proposers, if the target had to wait for them
    draft_seconds: float = 0.0  # from the first rank's first call to a proposer to the last answer
    transport_seconds: float = 0.0  # how much longer the router waited than the first rank worked
    seconds: float = 0.0  # of the whole round
    rank_continues: bool = False  # whether the first rank has gone on to another round by itself
    result: StepResult = StepResult({})
    advanced: list[tuple[Request, Verdict, int]] = field(default_factory=list)  # with the tokens kept
    cancelled: set[str] = field(default_factory=set)  # the requests cancelled since their verdicts


def process_outputs(
    done: Round,
    controller: Controller,
    recorder: StatsRecorder,
    pacer: OutputPacer,
    handles: Sequence[ProposerHandle],
    clock: Callable[[], float],
) -> list[tuple[str, Output]]:
    """Returns the outputs that are due. A request's statistics are recorded before its last output leaves."""
    decisions, result, phases, began = done.decisions, done.result, _phases(done), clock()
    advanced = [request for request, _, _ in done.advanced if request.id not in done.cancelled]
    outputs = pacer.take(advanced, began, may_hold=done.rank_continues and not result.prefill_rows)
    phases.detokenising = clock() - began

    passes = max([len(proposal.passes) for proposal in done.proposals.values()], default=0)
    inside = next((handle for handle in handles if handle.info.inside_target), None)
    if inside and decisions.draft_depth and result.verdicts and not result.prefill_rows:
        own_passes = inside.info.passes(decisions.draft_depth)
        inside.pass_seconds.observe(len(result.verdicts), result.draft_seconds / own_passes)
        passes += own_passes
    measured = _measure(done)
    if measured.batch and not measured.prefill_rows:
        controller.time_round(decisions, measured)
    cost = _attribute(done, measured, controller.timing, inside)
    controller.audit.record(decisions, measured, cost)
    asked = list(done.proposals)
    guesses = [
        controller.check_guesses(decisions, r, verdict.tokens[:count], asked)
        for r, verdict, count in done.advanced
    ]
    with recorder.own_cost():
        recorder.use(handles)
        for (request, verdict, count), own in zip(done.advanced, guesses, strict=True):
            recorder.tokens(request, count)
            if request.id in decisions.trees:
                recorder.decode(decisions, request, verdict, count, cost, own)
        recorder.round(decisions, list(done.proposals.values()), result, phases, passes, cost)
    return outputs


def _phases(done: Round) -> Phases:
    result = done.result
    models = max(
        [p.seconds for handle, p in done.proposals.items() if not handle.runs_in_router], default=0.0
    )
    draft = (models or done.lookup_seconds) + result.draft_seconds
    transport = done.transport_seconds + (max(0.0, done.draft_seconds - models) if models else 0.0)
    scheduling = max(0.0, done.seconds - draft - result.model_seconds - transport)
    return Phases(draft, result.model_seconds, transport, scheduling)


def _attribute(
    done: Round, measured: MeasuredRound, timing: TimingEstimator, inside: ProposerHandle | None
) -> RoundAttribution:
    waited_for = {inside.name: done.result.draft_seconds} if inside else {}
    drafts = {
        handle.name: p.seconds
        for handle, p in done.proposals.items()
        if handle.runs_model and handle is not inside
    }
    for name, seconds in drafts.items():  # The whole wait is charged to the slowest, and less to the others.
        waited_for[name] = max(0.0, done.draft_seconds - max(drafts.values()) + seconds)
    mean_nodes = (measured.rows - measured.batch) / max(1, len(done.decisions.speculating))
    whole, plain = measured.seconds, timing.plain_seconds(max(1, measured.batch))
    interference = timing.interference(max(1, measured.batch)) if measured.drafting else 0.0
    if measured.prefill_rows:  # The nodes shared their pass with a prompt, where every row has its full cost.
        without, rows = measured.prefill_rows + measured.batch, measured.prefill_rows + measured.rows
        verifying = measured.model * (1 - timing.pass_seconds(without) / timing.pass_seconds(rows))
        whole = plain + measured.drafting + interference + verifying
    elif measured.rows == measured.batch:
        # A round that verifies nothing is a plain round, however busy the host.
        verify_seconds = max(measured.model, whole - measured.drafting)
        plain = max(verify_seconds - interference, min(verify_seconds, plain))
    return RoundAttribution(whole, plain, measured.drafting, waited_for, mean_nodes, measured.draft_prefill)


def _measure(done: Round) -> MeasuredRound:
    result, trees = done.result, done.decisions.trees
    verdicts = [own for i, own in result.verdicts.items() if not result.prefill_rows or i in trees]
    rows = len(verdicts) + sum([verdict.verified for verdict in verdicts])
    tokens = sum([len(verdict.tokens) for verdict in verdicts])
    model, scheduling = result.model_seconds, result.scheduling_seconds
    prefills = [
        handle.prefill_seconds(proposal) for handle, proposal in done.proposals.items() if handle.runs_model
    ]
    drafting = result.draft_seconds + (done.draft_seconds if prefills else 0.0)
    drafted = len(done.decisions.candidates) + len(done.decisions.sole_drafts)
    seconds = done.seconds, model, scheduling, drafting, max(prefills, default=0)
    started, sizes = done.decisions.already_started, (result.padded_rows, result.prefill_rows)
    return MeasuredRound(len(verdicts), rows, tokens, *seconds, drafted, started, *sizes)
