"""The router's server for the ingresses. Requests and cancellations come in, and outputs go out."""

import asyncio
import contextlib
from collections import defaultdict

from msgspec.structs import replace

from engine.errors import RequestError
from engine.host import heap
from engine.logs import logger
from engine.messages import TargetInfo
from engine.requests.request import Generation, Output
from engine.rounds.router import RoundOutputs, Router
from engine.serving_state import ServingState
from engine.tree import MAX_DEPTH
from engine.validation import valid_sampling, valid_tokens
from engine.wire.protocol import Cancel, Outputs, Status, Submit, ToRouter, UnreadableSubmit, decode_to_router
from engine.wire.sockets import Listener, Peer, WireNode

_SWEEP_SECONDS, _POLL_SECONDS = 0.5, 0.005


class RouterServer:
    """Submits each ingress's requests to the `Router`, and sends every output to the ingress that owns it."""

    def __init__(self, router: Router, node: WireNode) -> None:
        self._router, self._listener = router, Listener(node, decode_to_router)
        self.address = self._listener.address
        self._status = Status(ready=True, draining=False, max_model_len=router.target.info.max_model_len)
        self._ingresses: set[Peer] = set()
        self._owners: dict[str, Peer] = {}
        self._preparing: dict[str, asyncio.Task[None]] = {}
        self._held: dict[str, Generation] = {}  # These have come during a pause or an update.
        router.deliver = self._deliver
        self._listener.listen(self._handle)

    async def run(self) -> None:
        trimmed = 0
        try:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                self.sweep()
                if not self._router.busy and self._listener.bytes_read > trimmed:
                    trimmed = self._listener.bytes_read
                    await asyncio.to_thread(heap.trim)
        finally:
            self._listener.close()

    def sweep(self) -> None:
        """Cancels the requests of every ingress that has disconnected."""
        if gone := set(self._listener.departed(self._ingresses)):
            self._ingresses -= gone
            for request_id in [i for i, peer in self._owners.items() if peer in gone]:
                self._cancel(request_id)

    def set_ready(self, ready: bool) -> None:
        self._announce(
            replace(self._status, ready=ready, max_model_len=self._router.target.info.max_model_len)
        )

    def set_state(self, state: ServingState) -> None:
        self._router.set_state(state)
        self._announce(replace(self._status, state=state))
        if not (state.transition or state.is_frozen):
            held, self._held = self._held, {}
            for generation in held.values():
                self._admit(generation)

    async def settle(self) -> None:
        """Returns once the router has halted, or has finished its requests, if its state asks for that."""
        router = self._router
        while not router.is_halted if router.state.is_frozen else router.state.transition and router.requests:
            await asyncio.sleep(_POLL_SECONDS)
        if "abort" in (router.state.pause_mode, router.state.sleep_mode):
            router.abort_all()

    async def drain(self) -> None:
        """Asks for no new requests, and waits. Each ingress disconnects once its requests here have ended."""
        self._announce(replace(self._status, draining=True))
        while self._ingresses:
            await asyncio.sleep(_SWEEP_SECONDS / 4)

    def _announce(self, status: Status) -> None:
        self._status = status
        for peer in self._ingresses:
            self._listener.send(peer, status)

    def _handle(self, peer: Peer, message: ToRouter | UnreadableSubmit) -> None:
        self._ingresses.add(peer)
        if isinstance(message, Submit):
            generation = message.generation
            if generation.id in self._owners:  # Its ingress has reconnected, and is resuming it.
                self._cancel(generation.id)
            self._owners[generation.id] = peer
            if generation.sampling.grammar:
                self._preparing[generation.id] = asyncio.create_task(self._prepare(generation))
            else:
                self._admit(generation)
        elif isinstance(message, UnreadableSubmit):
            reason = f"The request has a value that the router cannot read: {message.reason}"
            self._refuse(peer, message.id, RequestError(reason))
        elif not isinstance(message, Cancel):
            self._listener.send(peer, self._status)
        elif self._owners.get(message.id) == peer:  # An ingress's `Cancel` always follows its `Submit`.
            self._cancel(message.id)

    async def _prepare(self, generation: Generation) -> None:
        with contextlib.suppress(Exception):  # `_admit` meets the same error, and reports it.
            await self._router.prepare(generation)
        del self._preparing[generation.id]
        self._admit(generation)

    def _admit(self, generation: Generation) -> None:
        outcome: Output | RequestError = Output()
        try:
            _check(generation, self._router.target.info)
            if self._must_wait(generation):
                return self._hold(generation)
            self._router.submit(generation)
        except RequestError as error:
            outcome = error
        except Exception:
            logger.exception("A request could not be admitted")
            outcome = RequestError("The request could not be admitted. See the server's log.", 500)
        self._deliver([(generation.id, outcome)])

    def _must_wait(self, generation: Generation) -> bool:
        """While the router drains, it still takes the rest of a reply that has begun."""
        if (state := self._router.state).is_frozen or not state.transition:
            return state.is_frozen
        return not (generation.resumed or self._router.has_group(generation.group))

    def _hold(self, generation: Generation) -> None:
        # The router's own limit lets one reply of many choices wait beside a full queue, and so does this.
        if len(self._held) >= 2 * self._router.capacity and not generation.resumed:
            raise self._router.refuse_as_busy()
        self._held[generation.id] = generation

    def _cancel(self, request_id: str) -> None:
        del self._owners[request_id]
        self._held.pop(request_id, None)
        if preparing := self._preparing.pop(request_id, None):
            preparing.cancel()
        self._router.cancel(request_id)

    def _deliver(self, items: RoundOutputs) -> None:
        outputs: defaultdict[Peer, list[tuple[str, Output]]] = defaultdict(list)
        for request_id, item in items:
            if (peer := self._owners.get(request_id)) is None:
                continue
            if isinstance(item, RequestError):
                self._refuse(peer, request_id, item)
            else:
                outputs[peer].append((request_id, item))
            if isinstance(item, RequestError) or item.ending:
                del self._owners[request_id]
        for peer, own in outputs.items():
            self._listener.send(peer, Outputs(own))

    def _refuse(self, peer: Peer, request_id: str, error: RequestError) -> None:
        refusal = error.message, error.status, error.param, error.code
        self._listener.send(peer, Outputs(refusals=[(request_id, refusal)]))


def _check(generation: Generation, target: TargetInfo) -> None:
    """Refuses values that could crash the engine. The ingress checks them too, with better messages."""
    texts = generation.prompt, generation.resumed, generation.prediction
    depth, budget = generation.speculation.depth, generation.thinking_budget
    constraints = generation.allowed_token_ids, *generation.bad_words, budget.forced if budget else ()
    room = target.max_model_len - len(generation.prompt)
    if not (
        generation.prompt
        and all(valid_tokens(tokens, target.vocab_size) for tokens in (*texts, *constraints))
        and all(generation.bad_words)
        and (not budget or (budget.tokens >= 0 and budget.forced))
        and valid_sampling(generation.sampling)
        and not generation.sampling.adapter
        and len(generation.resumed) < (generation.max_tokens or max(1, room))
        and (not isinstance(depth, int) or 0 <= depth <= MAX_DEPTH)
    ):
        raise RequestError("The request has a token or a setting that is out of range.")
