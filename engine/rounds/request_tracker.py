"""The router's record of its requests, and of how far the target has got with each."""

from itertools import islice

from engine.contracts import Target
from engine.messages import Occupancy, StepResult
from engine.requests.request import Request
from engine.rounds.admission import FairAdmission


class RequestTracker:
    """Holds every unfinished request. A request is queued, is then sent to the target, and then decodes."""

    def __init__(self, target: Target) -> None:
        self._target, self.admission = target, FairAdmission()
        self.by_id: dict[str, Request] = {}  # in order of arrival
        self.decoding: dict[str, Request] = {}  # the requests whose prefill is done
        self.with_prediction: set[str] = set()  # the ids of the requests that have a predicted output
        self.last_result = StepResult({})  # of the target's latest step

    @property
    def occupancy(self) -> Occupancy:
        """The target's last count, less the requests that have ended since. All the others are waiting."""
        reported = self.last_result.occupancy
        num_running = min(reported.running, len(self.by_id))
        return Occupancy(num_running, len(self.by_id) - num_running, reported.held_blocks)

    def add(self, request: Request) -> None:
        assert request.id not in self.by_id
        self.by_id[request.id] = request
        self.admission.add(request)
        if request.prediction:
            self.with_prediction.add(request.id)

    def remove(self, request_id: str) -> Request:
        request = self.by_id.pop(request_id)
        self.admission.remove(request)
        self.decoding.pop(request_id, None)
        self.with_prediction.discard(request_id)
        return request

    def sent(self, request_id: str) -> Request | None:
        """Returns the request if the target holds it. A report may still name one that has left."""
        return self.admission.sent.get(request_id)

    def mark_preempted(self, request: Request) -> None:
        request.decoding = False
        self.decoding.pop(request.id, None)

    def resend_all(self) -> None:
        """Queues every request to be sent again, after the target was lost."""
        for request in self.admission.sent.values():
            request.decoding = False
        self.admission.reset()
        self.decoding, self.last_result = {}, StepResult({})

    def prefilling(self) -> list[Request]:
        """Returns the requests that the target is prefilling, or will prefill next."""
        if len(self.decoding) == len(self.by_id):
            return []
        next_to_run = islice(self.admission.admitted(), self.max_running())
        return [request for request in next_to_run if not request.decoding]

    def max_running(self) -> int:
        """Estimates how many requests can run at once. It is `max_num_seqs` unless the target has a queue."""
        reported = self.last_result.occupancy
        return max(1, reported.running if reported.waiting else self._target.info.max_running)

    def expected_batch_size(self) -> int:
        """Estimates the batch once the queued prompts are prefilled, as far as the KV cache has room."""
        reported, info = self.last_result.occupancy, self._target.info
        num_fitting = info.max_running
        if reported.held_blocks:
            num_fitting = reported.running * info.total_blocks // reported.held_blocks
        return min(len(self.by_id), info.max_running, num_fitting)
