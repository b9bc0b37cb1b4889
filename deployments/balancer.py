"""Serve's hook for choosing among the Router's replicas."""

import time
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from engine.rounds.affinity import Affinity

_PROMISE_SECONDS = 2.0


class Balancer(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity: Affinity[ReplicaID] = Affinity()
        self._under_way: Counter[ReplicaID] = Counter()
        # In a burst, many requests are placed before the first has been sent.
        self._promised: dict[int, tuple[ReplicaID, float]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        replicas, now = {replica.replica_id: replica for replica in candidate_replicas}, time.monotonic()
        if not replicas or pending_request is None or not pending_request.args:
            return [candidate_replicas]
        self._promised = {
            key: promise for key, promise in self._promised.items() if now - promise[1] < _PROMISE_SECONDS
        }
        loads = self._under_way + Counter(replica for replica, _ in self._promised.values())
        ranked = self._affinity.rank(pending_request.args[0].prompt, {key: loads[key] for key in replicas})
        self._promised[id(pending_request)] = (ranked[0], now)
        return [[replicas[key]] for key in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._promised.pop(id(pending_request), None)
        self._under_way[replica_id] += 1

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._under_way[replica_id] -= 1
        if not self._under_way[replica_id]:
            del self._under_way[replica_id]
