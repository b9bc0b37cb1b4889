"""A draft worker's server, which answers the calls of any number of targets' first ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.contracts import DRAFT_LOST, Proposer, ResidentDraft
from engine.logs import logger
from engine.messages import Ask, HiddenStates, Proposal
from engine.wire.protocol import (
    Advance,
    Attach,
    Attached,
    BeginResident,
    Expect,
    FromWorker,
    Nodes,
    PackedAsks,
    Propose,
    Proposed,
    ReadStates,
    Settings,
    StatesReply,
    ToProposer,
    decode_from_worker,
)
from engine.wire.sockets import Address, Connection, Listener, Peer

_STATES_SECONDS = 1.0  # A stalled target must not hold up the draft's work for other targets.


class RemoteStates:
    """A draft head's `StateSource`. It reads hidden states from the target's first rank."""

    def __init__(self, address: Address, node: str) -> None:
        self._address, self._node = address, node
        self._connection: Connection[FromWorker] = Connection(address, node, decode_from_worker)

    def __call__(self, positions: Mapping[str, range], aux_layers: Sequence[int]) -> HiddenStates:
        if self._connection.closed:
            self._connection = Connection(self._address, self._node, decode_from_worker)
        self._connection.send(ReadStates(positions, aux_layers))
        answer = self._connection.receive(_STATES_SECONDS)
        if isinstance(answer, StatesReply):
            return answer.states
        self.close()  # A late reply must not be taken for the reply to the next call.
        return HiddenStates({})

    def close(self) -> None:
        self._connection.close()


@dataclass(slots=True)
class _Attachment:
    key: str
    states: RemoteStates | None
    resident: ResidentDraft | None = None
    requests: int = 0  # in the resident batch

    def rows_of(self, data: bytes) -> NDArray[np.int32]:
        return np.frombuffer(data, np.int32).reshape(self.requests, -1)


def _close_resident(attachment: _Attachment) -> None:
    resident, attachment.resident = attachment.resident, None
    if resident:
        resident.close()


class ProposerServer:
    """Runs ranks' calls on a worker's proposers, and frees a rank's requests when it disconnects."""

    def __init__(self, listener: Listener[Any], node: str) -> None:
        self.proposers: dict[str, Proposer] = {}
        self._listener, self._node = listener, node
        self._attachments: dict[Peer, _Attachment] = {}
        self._owners: dict[tuple[str, str], tuple[Peer, Settings]] = {}  # by proposer and request
        self._ahead: Proposer | None = None

    @property
    def busy(self) -> bool:
        return self._ahead is not None

    def handle(self, peer: Peer, message: ToProposer) -> None:
        if isinstance(message, Attach):
            states = RemoteStates(message.states, self._node) if message.states else None
            self._detach(peer)
            self._attachments[peer] = _Attachment(message.proposer, states)
        attachment = self._attachments.get(peer)
        if attachment and isinstance(message, Propose):
            _close_resident(attachment)
        if attachment is None or (proposer := self.proposers.get(attachment.key)) is None:
            return self._listener.dismiss(peer)
        proposer.states = attachment.states
        if isinstance(message, Propose | Expect | BeginResident) and not message.asks.valid():
            logger.warning("A peer asked for a proposal with values out of range, and was dismissed.")
            self._listener.dismiss(peer)
        elif isinstance(message, Propose):
            asks, lost = self._claim(peer, attachment.key, message.asks)
            proposal = proposer.propose(asks) if asks else Proposal({})
            if lost:
                proposal = replace(proposal, fallbacks={**proposal.fallbacks, **lost})
            self._listener.send(peer, Proposed(proposal))
        elif isinstance(message, Expect):
            asks, _ = self._claim(peer, attachment.key, message.asks)
            trees = {i: tree for i, tree in message.trees.items() if self._owns(peer, attachment.key, i)}
            proposer.expect(asks, trees)
            self._ahead = proposer
        elif isinstance(message, BeginResident):
            asks, lost = self._claim(peer, attachment.key, message.asks)
            _close_resident(attachment)
            if asks and proposer.info.resident:
                attachment.resident = proposer.open_resident(asks, message.shape, message.guesses)
                attachment.requests = len(asks)
            if lost:
                _close_resident(attachment)
            self._send_nodes(peer, attachment, b"")
        elif isinstance(message, Advance):
            if attachment.resident and message.verdicts:
                attachment.resident.advance(attachment.rows_of(message.verdicts))
            if message.drafts:
                self._send_nodes(peer, attachment, message.verifying)
        elif isinstance(message, Attach):
            self._listener.send(peer, Attached())
        else:
            self._release(peer, attachment.key, message.ids)

    def work_ahead(self) -> None:
        proposer, self._ahead = self._ahead, None
        if proposer and proposer.work_ahead():
            self._ahead = proposer

    def sweep(self) -> None:
        """Releases the requests of every rank that has disconnected."""
        for peer in self._listener.departed(self._attachments):
            self._detach(peer)

    def _send_nodes(self, peer: Peer, attachment: _Attachment, verifying: bytes) -> None:
        resident = attachment.resident
        drafted = resident.draft(attachment.rows_of(verifying) if verifying else None) if resident else None
        self._listener.send(peer, Nodes(drafted[0].tobytes(), drafted[1]) if drafted else Nodes())
        if resident:
            resident.settle()

    def _detach(self, peer: Peer) -> None:
        if attachment := self._attachments.pop(peer, None):
            if attachment.states:
                attachment.states.close()
            self._release(peer, attachment.key, [request_id for _, request_id in self._owners])

    def _claim(self, peer: Peer, key: str, asks: PackedAsks) -> tuple[list[Ask], dict[str, str]]:
        """Unpacks the asks. Only the connection that last sent a request from its start may continue it."""
        self._owners |= {(key, request_id): (peer, own) for request_id, own in asks.settings.items()}
        known, lost = [], {}
        for request_id, start, tokens, budget in asks.rows:
            if (owner := self._owners.get((key, request_id))) and owner[0] == peer:
                known.append(Ask(request_id, start, tokens, *owner[1], asks.budgets[budget]))
            else:
                lost[request_id] = DRAFT_LOST
        return known, lost

    def _owns(self, peer: Peer, key: str, request_id: str) -> bool:
        return self._owners.get((key, request_id), (None,))[0] == peer

    def _release(self, peer: Peer, key: str, ids: Sequence[str]) -> None:
        own = [i for i in ids if self._owns(peer, key, i) and self._owners.pop((key, i))]
        if own and key in self.proposers:
            self.proposers[key].release(own)
