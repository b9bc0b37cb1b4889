"""Decides which sequences the target gets, so that HTTP requests share its running slots fairly.

A group is the choices of one HTTP request (`n`, or several prompts). Backends schedule in about the order of
arrival, so a group's first choice is sent at once, and its other choices are deferred until there is room. A
choice's position is the number of its group's choices that were admitted before it. A lower position goes
first and, if the target is full, preempts a higher position. That holds among requests of one priority. The
choices of a more urgent request are all sent, and the target makes room for them.
"""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from operator import attrgetter

from engine.messages import StepResult, TargetInfo
from engine.requests.request import Request

STEP_TOKENS = 1 << 17  # A step stops adding requests at this many tokens, which take time to send and hash.
REST_ROUNDS = 32  # how long a preempted group may not grow, since the next arrival may need the slot too
ALONE_AFTER_CRASHES = 2  # A request that has seen this many target crashes in a row is retried alone.

_PRIORITY = attrgetter("priority")


@dataclass(slots=True, eq=False)
class _Group:
    priority: int
    admitted: list[Request] = field(default_factory=list)  # sent to the target, or about to be
    deferred: deque[Request] = field(default_factory=deque)
    ceiling: int = 0  # the most choices that may be admitted before round `rests_until`
    rests_until: int = 0

    @property
    def size(self) -> int:
        return len(self.admitted) + len(self.deferred)


class FairAdmission:
    """The queue in front of the target. It admits, defers and preempts choices by their position."""

    def __init__(self) -> None:
        self.sent: dict[str, Request] = {}  # in the target's order
        self.unsent: dict[str, Request] = {}  # admitted, and to be sent in the next steps
        self.dropped: list[str] = []  # the ids that the next step tells the target to drop
        self._groups: dict[str, _Group] = {}
        self._multi_choice: dict[str, _Group] = {}  # the groups with several choices
        self._suspects: list[Request] = []
        self._num_deferred = self._round = 0
        self._freed = 0  # running slots that the next step will free
        self._stuck: tuple[str, int] = ("", 0)  # the last request that caused preemptions, and how many

    def admitted(self) -> Iterator[Request]:
        """The requests that have been sent, and then those that are about to be."""
        return chain(self.sent.values(), self.unsent.values())

    def has_room(self, group: str, capacity: int, priority: int = 0) -> bool:
        """Checks the queue's limit. Less urgent requests do not count, up to as many again as the limit."""
        if self._has_room(group, capacity):
            return True
        less_urgent = [each for each in self._groups.values() if each.priority > priority]
        uncounted = sum(each.size for each in less_urgent) if group in self._groups else len(less_urgent)
        return self._has_room(group, capacity + min(capacity, uncounted))

    def _has_room(self, group: str, capacity: int) -> bool:
        """A new group is refused only if there are `capacity` groups already.

        For a further choice all choices count, except the further choices of the largest other group.
        """
        if group not in self._groups:
            return len(self._groups) < capacity
        choices = len(self.sent) + len(self.unsent) + self._num_deferred
        others = (other.size - 1 for name, other in self._multi_choice.items() if name != group)
        return choices < capacity or choices - max(others, default=0) < capacity

    def add(self, request: Request) -> None:
        group = self._groups.get(request.group) or _Group(request.priority)
        self._groups[request.group] = group
        group.deferred.append(request)
        self._num_deferred += 1
        if group.admitted:
            self._multi_choice[request.group] = group
        else:
            self._admit(group)

    def remove(self, request: Request) -> None:
        group = self._groups[request.group]
        if request.id in self.sent or request.id in self.unsent:
            self._withdraw(request)
        else:
            group.deferred.remove(request)
            self._num_deferred -= 1
        if group.deferred and not group.admitted:
            self._admit(group)
        if group.size < 2:
            self._multi_choice.pop(request.group, None)
        if not group.size:
            del self._groups[request.group]

    def take(self) -> list[Request]:
        """Returns the requests for the next step to add. Those suspected of crashing the target go singly."""
        self._suspects = [r for r in self._suspects if r.crashes and r.group in self._groups]
        suspect = next((r for r in self._suspects if r is self.sent.get(r.id, self.unsent.get(r.id))), None)
        due = [suspect] * (suspect.id in self.unsent) if suspect else list(self.unsent.values())
        taken, tokens, self._freed = [], 0, 0
        for request in sorted(due, key=_PRIORITY):
            if tokens >= STEP_TOKENS:
                break
            taken.append(request)
            tokens += len(request.tokens)
        for request in taken:
            self.sent[request.id] = self.unsent.pop(request.id)
        return taken

    def take_dropped(self) -> tuple[str, ...]:
        """Returns the ids for the next step to drop."""
        dropped, self.dropped = tuple(self.dropped), []
        return dropped

    def reset(self) -> None:
        """Queues every admitted request to be sent again, after the target was lost."""
        self.sent, self.unsent, self.dropped = {}, self.sent | self.unsent, []
        everyone = chain(self.unsent.values(), *(group.deferred for group in self._multi_choice.values()))
        self._suspects = [request for request in everyone if request.crashes >= ALONE_AFTER_CRASHES]

    def resend(self, requests: Sequence[Request]) -> None:
        """Has the target drop these requests, which it holds, and take them again before any others."""
        self.dropped += [request.id for request in requests]
        self.unsent = {request.id: self.sent.pop(request.id) for request in requests} | self.unsent

    def rebalance(self, last: StepResult, target: TargetInfo) -> list[Request]:
        """Rebalances the slots before a round, given the last result. Returns the preempted requests."""
        self._round += 1
        running, waiting = last.occupancy.running, last.occupancy.waiting
        if not (self._num_deferred or (waiting and self._multi_choice)):
            return []
        queued = list(islice((r for r in reversed(self.sent.values()) if not r.decoding), waiting))[::-1]
        # Prefill may always use half of a pass. If it used less, the queue is waiting for slots or memory.
        full = running >= target.max_running or 2 * last.prefill_rows < target.max_rows - running
        queue, evicted = dict[Request, int](), []
        for priority, alike in groupby(sorted([*queued, *self.unsent.values()], key=_PRIORITY), _PRIORITY):
            queue |= (own := self._sort_queue(list(alike), priority))
            if full and queued:
                evicted += self._evict(own, priority, for_memory=running < target.max_running)
        self._fill(
            [request for request in queue if request.id in self.sent or request.id in self.unsent], target
        )
        return evicted

    def _sort_queue(self, queue: list[Request], priority: int) -> dict[Request, int]:
        """Defers queued choices that are ahead of a lower position. Returns the others, with positions."""
        waiting = self._groups_of(queue)
        rivals = [group for group in self._growing() if group.priority == priority and group not in waiting]
        next_ranks = [len(group.admitted) for group in rivals]
        lowest = min(next_ranks, default=len(self.sent) + len(queue))
        kept, behind = [], Counter[str]()
        for request in reversed(queue):
            position = len(self._groups[request.group].admitted) - 1 - behind[request.group]
            if position > lowest:
                self._defer(request)
            else:
                kept.append((request, lowest := position))
                behind[request.group] += 1
        return dict(reversed(kept))

    def _evict(self, queue: dict[Request, int], priority: int, for_memory: bool) -> list[Request]:
        running = {
            name: [r for r in group.admitted if r not in queue]
            for name, group in self._multi_choice.items()
            if group.priority == priority
        }
        order = {request: place for place, request in enumerate(self.admitted())}

        def may_evict(claimant: Request, position: int, own: list[Request]) -> bool:
            # The target itself preempts choices that overtook the claimant, if their memory would help.
            return len(own) > position + 1 and not (for_memory and order[own[position + 1]] > order[claimant])

        claims = [
            (request, position)
            for request, position in queue.items()
            if request.id in self.sent and any(may_evict(request, position, own) for own in running.values())
        ][self._freed :]
        if not claims:
            return []
        # The memory that a prompt lacks is unknown, so the preemptions for it double while it still waits.
        first = claims[0][0].id
        times = 2 * self._stuck[1] if self._stuck[0] == first else 1
        evicted = []
        for claimant, position in chain([claims[0]] * (times - 1), claims):
            if not (names := [name for name, own in running.items() if may_evict(claimant, position, own)]):
                continue
            name = max(names, key=lambda name: len(running[name]))
            group = self._multi_choice[name]
            evicted.append(running[name].pop())
            for request in group.admitted[::-1]:
                if request in queue or request is evicted[-1]:
                    self._defer(request)
            group.ceiling, group.rests_until = len(group.admitted), self._round + REST_ROUNDS
        self._stuck = (first, min(times, len(evicted))) if evicted else ("", 0)
        return evicted

    def _fill(self, queue: list[Request], target: TargetInfo) -> None:
        """Admits deferred choices, lowest position first, while the target has room or holds a higher one.

        A choice that waits in the target may lack memory that smaller choices do not need, so it blocks only
        its own group. Any other group may double in each round, until one of its choices has to wait too.
        """
        waiting = [request for request in queue if request.id in self.sent]
        blocked = self._groups_of(waiting)
        room = target.max_running - len(self.sent) + len(waiting) - len(self.unsent)
        limits: dict[_Group, int] = {}
        if waiting and room > 0:
            limits = {group: 0 if group in blocked else 2 * len(group.admitted) for group in self._growing()}
        # A choice's place in the order is its priority, and then its position.
        highest = max([(g.priority, len(g.admitted) - 1) for g in self._groups.values()], default=(0, 0))
        heap = [((g.priority, len(g.admitted)), order, g) for order, g in enumerate(self._growing())]
        heapq.heapify(heap)
        tokens = sum([len(r.tokens) for r in (self.unsent.values() if limits else queue)])
        while heap and tokens < STEP_TOKENS and (room > 0 or heap[0][0] < highest):
            (priority, position), order, group = heapq.heappop(heap)
            if limits and position >= limits[group]:
                continue
            tokens, room = tokens + len(self._admit(group).tokens), room - 1
            if self._may_grow(group):
                heapq.heappush(heap, ((priority, position + 1), order, group))

    def _groups_of(self, requests: list[Request]) -> set[_Group]:
        return {self._groups[request.group] for request in requests if request.id in self.sent}

    def _growing(self) -> list[_Group]:
        return [group for group in self._multi_choice.values() if self._may_grow(group)]

    def _may_grow(self, group: _Group) -> bool:
        return bool(group.deferred) and (
            self._round >= group.rests_until or len(group.admitted) < group.ceiling
        )

    def _admit(self, group: _Group) -> Request:
        request = group.deferred.popleft()
        group.admitted.append(request)
        self.unsent[request.id] = request
        self._num_deferred -= 1
        return request

    def _defer(self, request: Request) -> None:
        self._withdraw(request)
        self._groups[request.group].deferred.appendleft(request)
        self._num_deferred += 1

    def _withdraw(self, request: Request) -> None:
        self._groups[request.group].admitted.remove(request)
        if self.unsent.pop(request.id, None) is None:
            del self.sent[request.id]
            self.dropped.append(request.id)
            self._freed += request.decoding
