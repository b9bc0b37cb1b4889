"""What the admin routes have changed of a running server. Every router and ingress has a copy."""

import hashlib
from typing import Literal

from msgspec import Struct

from engine.errors import RequestError

PauseMode = Literal["abort", "wait", "keep"]  # what becomes of the requests that are under way
SleepTag = Literal["weights", "kv_cache", "scheduling"]
WEIGHTS_CHANGED = "weights_changed"  # the code of the error that ends an answer which would mix two sets


def weights_changed() -> RequestError:
    return RequestError(
        "The weights changed before this answer was whole. Ask again.", 503, code=WEIGHTS_CHANGED
    )


def short_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class WeightsVersion(Struct, frozen=True, array_like=True):
    """Names the target's weights."""

    fingerprint: str = ""
    # One answer may have tokens from several sets of weights only if the sets have the same lineage. Every
    # update begins a new lineage, unless it is made in a pause that has kept the running requests.
    lineage: str = ""

    def with_adapter(self, adapter: str) -> "WeightsVersion":
        """The version as a request sees it. Its fingerprint is the reply's `system_fingerprint`."""
        return WeightsVersion(f"fp_{short_digest(self.fingerprint, adapter)}", f"{self.lineage}/{adapter}")


class LoraAdapter(Struct, frozen=True, array_like=True):
    name: str
    path: str
    id: str  # a digest of its weights


class ServingState(Struct, frozen=True):
    """The Target deployment owns this state, and sends every change to the routers."""

    sequence: int = 0  # A later state has a higher number.
    weights: WeightsVersion = WeightsVersion()
    weight_version: str = "default"  # the trainer's own name for the weights
    adapters: tuple[LoraAdapter, ...] = ()
    cache_epoch: int = 0  # Prefixes that were cached in an earlier epoch are never found again.
    kv_epoch: int = 0  # When this changes, the running requests' KV is computed again too.
    # A change that is being made first lets the running requests end, or stops them where they are.
    transition: Literal["", "draining", "frozen"] = ""
    pause_mode: PauseMode | None = None  # set while the server is paused
    sleep_mode: PauseMode | None = None  # set while the server is asleep
    sleep_level: int = 0  # Level 1 frees the KV cache and offloads the weights, and level 2 frees both.
    asleep: frozenset[SleepTag] = frozenset()  # the tags that have yet to be woken
    outage: str | None = None  # why requests are refused until the next update of the weights

    @property
    def is_frozen(self) -> bool:
        """Whether no round may run."""
        return bool(self.transition == "frozen" or self.pause_mode or self.sleep_mode)

    @property
    def keeps_requests(self) -> bool:
        """Whether the requests that are under way may go on with other weights."""
        return "keep" in (self.pause_mode, self.sleep_mode)

    def adapter(self, name: str | None) -> LoraAdapter | None:
        return next((each for each in self.adapters if each.name == name), None)
