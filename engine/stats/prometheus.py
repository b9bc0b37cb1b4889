"""The cluster's counts as Prometheus text, under vLLM's names where it has them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.samples import LearningStatus
from engine.stats.cluster import ClusterStats, RouterReport
from engine.stats.counts import BUCKETS, LATENCY_BOUNDS, Acceptance, Counts
from engine.stats.http import HttpCounts

_LABELS = ["model_name", "engine"]

# metric: (the name of the sum, the name of its label, help)
_SUMS = {
    "vllm:prompt_tokens": ("prompt_tokens", None, "Prompt tokens."),
    "vllm:generation_tokens": ("generation_tokens", None, "Tokens generated."),
    "vllm:prefix_cache_queries": ("prompt_tokens", None, "Prompt tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": ("cached_tokens", None, "Prompt tokens found in the prefix cache."),
    "vllm:num_preemptions": ("preemptions", None, "Requests put back in the queue, for memory or fairness."),
    "vllm:request_success": ("finished", "finished_reason", "Requests that have ended."),
    "outrider_requests_rejected": ("rejected", None, "Requests refused with a 429."),
    "outrider_target_restarts": ("target_restarts", None, "Times that a router lost its target."),
    "outrider_fallbacks": ("fallbacks", "cause", "Rounds in which a proposer did not serve a request."),
    "outrider_decode_passes": ("decode_rounds", None, "Rounds without prefill."),
    "outrider_decode_seats": ("decode_seats", None, "Requests in rounds without prefill, summed."),
    "outrider_phase_seconds": ("phase_seconds", "phase", "Time of rounds without prefill."),
    "outrider_prefill_seconds": ("prefill_seconds", None, "Time of rounds with prefill."),
    "outrider_guesses": ("guesses", "proposer", "First guesses checked against the emitted text."),
    "outrider_right_guesses": ("right_guesses", "proposer", "First guesses that were right."),
    "outrider_declined": ("declined", "proposer", "Rounds in which the controller did without a draft."),
    "outrider_ahead_tries": ("ahead_tries", None, "Proposals that the draft worked ahead for."),
    "outrider_ahead_hits": ("ahead_hits", None, "Verdicts that the draft had foreseen."),
}
Field = tuple[Callable[[Acceptance], float], str]
_DRAFTS: dict[str, Field] = {
    "num_drafts": (lambda a: a.drafts, "Rounds, per request, that proposed a token."),
    "num_draft_tokens": (lambda a: a.draft_tokens, "Tokens proposed."),
    "num_accepted_tokens": (lambda a: a.accepted_tokens, "Proposed tokens that were accepted."),
}
_ROUNDS: dict[str, Field] = {
    "rounds": (lambda a: a.rounds, "Decode rounds, per request, with or without a draft."),
    "emitted_tokens": (lambda a: a.tokens, "Tokens emitted by decode rounds."),
    "speculative_seconds": (lambda a: a.seconds, "Time that requests spent in rounds with speculation on."),
    "plain_equivalent_seconds": (
        lambda a: a.plain_seconds,
        "Time that plain decoding takes for their tokens.",
    ),
}
_GUESSES: dict[str, Field] = {
    "guesses": (lambda a: a.guesses, "First guesses checked against the emitted text."),
    "right_guesses": (lambda a: a.right_guesses, "First guesses that were right."),
}
_HISTOGRAMS = {
    "time_to_first_token": "Time from arrival to the first token.",
    "inter_token_latency": "Time between tokens. Those of one round share its time.",
    "request_time_per_output_token": "A request's mean time per token after the first.",
    "e2e_request_latency": "Time from arrival to the last token.",
}
_GAUGES: dict[str, tuple[Callable[[RouterReport], float], str]] = {
    "vllm:num_requests_running": (lambda r: r.occupancy.running, "Requests that the target is serving."),
    "vllm:num_requests_waiting": (lambda r: r.occupancy.waiting, "Requests in the queue."),
    "vllm:kv_cache_usage_perc": (
        lambda r: r.occupancy.held_blocks / max(1, r.total_blocks),
        "The target's KV cache in use; 1 is full.",
    ),
}
_TRAINER_COUNTERS: dict[str, tuple[Callable[[LearningStatus], float], str]] = {
    "promotions": (lambda each: each.promotions, "Learned versions that have taken over."),
    "rollbacks": (lambda each: each.rollbacks, "Versions that did worse, and were taken back."),
}
_TRAINER_GAUGES: dict[str, tuple[Callable[[LearningStatus], float], str]] = {
    "version": (lambda each: each.version, "The version that is serving; 0 is the model as it came."),
    "buffered_requests": (lambda each: each.buffered, "Requests in the trainer's buffer."),
    "trainer_failing": (
        lambda each: each.state == "down" or bool(each.error),
        "1 while the trainer is down or has an error.",
    ),
}


@dataclass(frozen=True)
class _Snapshot(Collector):
    model: str
    replicas: Mapping[int, Counts]
    live: list[RouterReport]
    http: HttpCounts
    learning: Mapping[str, LearningStatus]

    def collect(self) -> Iterator[Metric]:
        for name, (key, label, text) in _SUMS.items():
            yield self._counter(name, text, [label] if label else [], _sums(key, label is not None))
        for prefix, fields in (("vllm:spec_decode_", _DRAFTS), ("outrider_", _ROUNDS)):
            for name, (read, text) in fields.items():
                yield self._counter(prefix + name, text, [], _total(read))
        for name, (read, text) in (_DRAFTS | _ROUNDS | _GUESSES).items():
            yield self._counter(f"outrider_breakdown_{name}", text, ["dimension", "value"], _slices(read))
        yield self._counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Drafts whose token at this position was accepted.",
            ["position"],
            lambda c: {(str(i),): n for i, n in enumerate(c.total.accepted_per_position)},
        )
        yield self._counter(
            "outrider_drafts_per_pos",
            "Drafts that reached this position.",
            ["position"],
            lambda c: {(str(i),): n for i, n in enumerate(c.total.proposed_per_position)},
        )
        for name, text in _HISTOGRAMS.items():
            yield self._histogram(name, text)
        for name, (gauge, text) in _GAUGES.items():
            family = GaugeMetricFamily(name, text, labels=_LABELS)
            for report in self.live:
                family.add_metric([self.model, str(report.replica)], gauge(report))
            yield family
        yield from _http_metrics(self.model, self.http)
        yield from _learning_metrics(self.model, self.learning)

    def _counter(self, name: str, text: str, labels: list[str], read: "Samples") -> Metric:
        family = CounterMetricFamily(name, text, labels=_LABELS + labels)
        for replica, counts in self.replicas.items():
            for values, count in read(counts).items():
                family.add_metric([self.model, str(replica), *values], count)
        return family

    def _histogram(self, name: str, text: str) -> Metric:
        family = HistogramMetricFamily(f"vllm:{name}_seconds", text, labels=_LABELS)
        for replica, counts in self.replicas.items():
            buckets = zip(BUCKETS, accumulate(counts.get(name, bound) for bound in BUCKETS), strict=True)
            family.add_metric([self.model, str(replica)], list(buckets), counts.get(name, "sum"))
        return family


Samples = Callable[[Counts], Mapping[tuple[str, ...], float]]


def _sums(key: str, labelled: bool) -> Samples:
    return lambda c: {(label,): n for label, n in c.labelled(key).items()} if labelled else {(): c.get(key)}


def _total(read: Callable[[Acceptance], float]) -> Samples:
    return lambda counts: {(): read(counts.total)}


def _slices(read: Callable[[Acceptance], float]) -> Samples:
    return lambda counts: {key: read(part) for key, part in counts.slices.items()}


def _http_metrics(model: str, counts: HttpCounts) -> Iterator[Metric]:
    # vLLM's `status` is only the class, such as 4xx. `code` tells a 429 from a 400.
    labels = ["model_name", "handler", "method", "status", "code"]
    requests = CounterMetricFamily("http_requests", "HTTP requests that have ended.", labels=labels)
    latency = HistogramMetricFamily(
        "http_request_duration_seconds", "Time from a request to its response's end.", labels=labels
    )
    bounds = [*(str(float(bound)) for bound in LATENCY_BOUNDS), "+Inf"]
    for (handler, method, status), durations in sorted(counts.series.items()):
        values = [model, handler, method, f"{status // 100}xx", str(status)]
        totals = list(accumulate(durations.buckets[place] for place in range(len(bounds))))
        requests.add_metric(values, totals[-1])
        latency.add_metric(values, list(zip(bounds, totals, strict=True)), durations.seconds)
    yield from (requests, latency)


def _learning_metrics(model: str, learning: Mapping[str, LearningStatus]) -> Iterator[Metric]:
    labels = ["model_name", "proposer"]  # One trainer serves all replicas, so there is no `engine` label.
    for kind, fields in ((CounterMetricFamily, _TRAINER_COUNTERS), (GaugeMetricFamily, _TRAINER_GAUGES)):
        for name, (read, text) in fields.items():
            family = kind(f"outrider_learning_{name}", text, labels=labels)
            for label, each in learning.items():
                family.add_metric([model, label], read(each))
            yield family
    trials = GaugeMetricFamily(
        "outrider_learning_tokens_per_round",
        "In the latest trial, replayed on unseen requests.",
        labels=[*labels, "version"],
    )
    for label, each in learning.items():
        for trial in each.curve[-1:]:
            trials.add_metric([model, label, "serving"], trial.serving)
            trials.add_metric([model, label, "candidate"], trial.candidate)
    yield trials


def prometheus_text(model: str, cluster: ClusterStats, now: float, http: HttpCounts | None = None) -> bytes:
    replicas, live = cluster.by_replica(), cluster.live(now)
    return generate_latest(_Snapshot(model, replicas, live, http or HttpCounts(), cluster.learning))
