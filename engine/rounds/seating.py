"""Decides which generations the target holds, so that requests share its seats fairly.

Every backend gives out seats in about the order sent. So a request's first choice is sent at once, and
its others are held back until there is room. A choice's rank is how many of its group's are seated ahead
of it. A lower rank goes first, and takes the seat of a higher one if the target is full.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from engine.messages import StepResult, TargetInfo
from engine.rounds.request import Request

STEP_TOKENS = 1 << 17  # that one step adds, besides its last request; sending and hashing them takes time
REST_ROUNDS = 32  # before a group takes back a seat that it gave up, which the next newcomer may want too
ALONE_AFTER_CRASHES = 2


@dataclass(slots=True, eq=False)
class _Group:
    seated: list[Request] = field(default_factory=list)  # sent to the target, or about to be
    parked: deque[Request] = field(default_factory=deque)
    ceiling: int = 0  # the most seats that it may have while it rests
    rests_until: int = 0

    @property
    def size(self) -> int:
        return len(self.seated) + len(self.parked)


class Seating:
    def __init__(self) -> None:
        self.sent: dict[str, Request] = {}  # in the target's order
        self.unsent: dict[str, Request] = {}  # seated, and due in the next steps
        self.dropped: list[str] = []  # of which the target has yet to hear
        self._groups: dict[str, _Group] = {}
        self._crowds: dict[str, _Group] = {}  # those with several choices
        self._suspects: list[Request] = []
        self._parked = self._round = 0
        self._freed = 0  # seats that the next step will empty
        self._stuck: tuple[str, int] = ("", 0)  # who was last made room for, and with how many seats

    def __iter__(self) -> Iterator[Request]:
        return chain(self.sent.values(), self.unsent.values())

    def has_room(self, group: str, places: int) -> bool:
        """A request's first choice counts whole requests. Its others count choices, bar the largest crowd."""
        if group not in self._groups:
            return len(self._groups) < places
        choices = len(self.sent) + len(self.unsent) + self._parked
        others = (crowd.size - 1 for name, crowd in self._crowds.items() if name != group)
        return choices < places or choices - max(others, default=0) < places

    def add(self, request: Request) -> None:
        group = self._groups.get(request.group) or self._groups.setdefault(request.group, _Group())
        group.parked.append(request)
        self._parked += 1
        if group.seated:
            self._crowds[request.group] = group
        else:
            self._seat(group)

    def remove(self, request: Request) -> None:
        group = self._groups[request.group]
        if request.id in self.sent or request.id in self.unsent:
            self._unseat(request)
        else:
            group.parked.remove(request)
            self._parked -= 1
        if group.parked and not group.seated:
            self._seat(group)
        if group.size < 2:
            self._crowds.pop(request.group, None)
        if not group.size:
            del self._groups[request.group]

    def take(self) -> list[Request]:
        """What the next step adds. After repeated crashes suspects go one at a time, to find the cause."""
        self._suspects = [r for r in self._suspects if r.crashes and r.group in self._groups]
        suspect = next((r for r in self._suspects if r is self.sent.get(r.id, self.unsent.get(r.id))), None)
        due = self.unsent.values() if suspect is None else [suspect] * (suspect.id in self.unsent)
        taken, tokens, self._freed = [], 0, 0
        for request in due:
            if tokens >= STEP_TOKENS:
                break
            taken.append(request)
            tokens += len(request.tokens)
        for request in taken:
            self.sent[request.id] = self.unsent.pop(request.id)
        return taken

    def start_over(self) -> None:
        """For a target that holds nothing."""
        self.sent, self.unsent, self.dropped = {}, self.sent | self.unsent, []
        everyone = chain(self.unsent.values(), *(group.parked for group in self._crowds.values()))
        self._suspects = [request for request in everyone if request.crashes >= ALONE_AFTER_CRASHES]

    def share(self, last: StepResult, target: TargetInfo) -> list[Request]:
        """Called before each round, with the last one's result. Returns those that lost their seats."""
        self._round += 1
        running, waiting = last.occupancy.running, last.occupancy.waiting
        if not (self._parked or (waiting and self._crowds)):
            return []
        queued = list(islice((r for r in reversed(self.sent.values()) if not r.decoding), waiting))[::-1]
        queue = self._sort_queue([*queued, *self.unsent.values()])
        # Prompts are sure of half of the rows, so a queue behind fewer is waiting for seats or memory.
        full = running >= target.max_running or 2 * last.prefill_rows < target.max_rows - running
        evicted = self._evict(queue, for_memory=running < target.max_running) if full and queued else []
        self._fill(
            [request for request in queue if request.id in self.sent or request.id in self.unsent], target
        )
        return evicted

    def _sort_queue(self, queue: list[Request]) -> dict[Request, int]:
        """Parks those that wait ahead of a lower rank, which loses no work. Returns the rest, with ranks."""
        waiting = self._groups_of(queue)
        next_ranks = [len(group.seated) for group in self._growing() if group not in waiting]
        lowest = min(next_ranks, default=len(self.sent) + len(queue))
        kept, behind = [], Counter[str]()
        for request in reversed(queue):
            rank = len(self._groups[request.group].seated) - 1 - behind[request.group]
            if rank > lowest:
                self._park(request)
            else:
                kept.append((request, lowest := rank))
                behind[request.group] += 1
        return dict(reversed(kept))

    def _evict(self, queue: dict[Request, int], for_memory: bool) -> list[Request]:
        seats = {name: [r for r in group.seated if r not in queue] for name, group in self._crowds.items()}
        order = {request: place for place, request in enumerate(self)}

        def may_evict(claimant: Request, rank: int, own: list[Request]) -> bool:
            # The target itself takes memory back from choices that overtook the claimant, if that helps.
            return len(own) > rank + 1 and not (for_memory and order[own[rank + 1]] > order[claimant])

        claims = [
            (request, rank)
            for request, rank in queue.items()
            if request.id in self.sent and any(may_evict(request, rank, own) for own in seats.values())
        ][self._freed :]
        if not claims:
            return []
        # Nothing says how much memory a prompt lacks, so one that still waits gets twice as many seats.
        first = claims[0][0].id
        times = 2 * self._stuck[1] if self._stuck[0] == first else 1
        evicted = []
        for claimant, rank in chain([claims[0]] * (times - 1), claims):
            if not (names := [name for name, own in seats.items() if may_evict(claimant, rank, own)]):
                continue
            name = max(names, key=lambda name: len(seats[name]))
            group = self._crowds[name]
            evicted.append(seats[name].pop())
            for request in group.seated[::-1]:
                if request in queue or request is evicted[-1]:
                    self._park(request)
            group.ceiling, group.rests_until = len(group.seated), self._round + REST_ROUNDS
        self._stuck = (first, min(times, len(evicted))) if evicted else ("", 0)
        return evicted

    def _fill(self, queue: list[Request], target: TargetInfo) -> None:
        """Seats the lowest ranks, while the target has room or holds a higher one.

        A request that waits in the target may lack memory that smaller ones do not. So it holds back the
        further choices of its own group only. Another group may double in each round, until one of its
        choices has to wait too.
        """
        waiting = [request for request in queue if request.id in self.sent]
        blocked = self._groups_of(waiting)
        room = target.max_running - len(self.sent) + len(waiting) - len(self.unsent)
        limits: dict[_Group, int] = {}
        if waiting and room > 0:
            limits = {group: 0 if group in blocked else 2 * len(group.seated) for group in self._growing()}
        highest = max([len(group.seated) - 1 for group in self._crowds.values()], default=0)
        heap = [(len(group.seated), order, group) for order, group in enumerate(self._growing())]
        heapq.heapify(heap)
        tokens = sum([len(r.tokens) for r in (self.unsent.values() if limits else queue)])
        while heap and tokens < STEP_TOKENS and (room > 0 or heap[0][0] < highest):
            rank, order, group = heapq.heappop(heap)
            if limits and rank >= limits[group]:
                continue
            tokens, room = tokens + len(self._seat(group).tokens), room - 1
            if self._may_grow(group):
                heapq.heappush(heap, (rank + 1, order, group))

    def _groups_of(self, requests: list[Request]) -> set[_Group]:
        return {self._groups[request.group] for request in requests if request.id in self.sent}

    def _growing(self) -> list[_Group]:
        return [group for group in self._crowds.values() if self._may_grow(group)]

    def _may_grow(self, group: _Group) -> bool:
        return bool(group.parked) and (self._round >= group.rests_until or len(group.seated) < group.ceiling)

    def _seat(self, group: _Group) -> Request:
        request = group.parked.popleft()
        group.seated.append(request)
        self.unsent[request.id] = request
        self._parked -= 1
        return request

    def _park(self, request: Request) -> None:
        self._unseat(request)
        self._groups[request.group].parked.appendleft(request)
        self._parked += 1

    def _unseat(self, request: Request) -> None:
        self._groups[request.group].seated.remove(request)
        if self.unsent.pop(request.id, None) is None:
            del self.sent[request.id]
            self.dropped.append(request.id)
            self._freed += request.decoding
