"""Starts and stops draft workers and trainers when the list of proposers changes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from deployments import placement
from deployments.draft.pool import DraftPool, describe
from deployments.draft.trainer_supervisor import Promote, TrainerSupervisor
from deployments.endpoints import ProposerWorkers
from deployments.resolved import Demand, DraftEntry, ResolvedConfig
from engine.errors import ConfigError
from engine.model.spec import DraftSpec
from proposers.options import LearningOptions, ProposerOptions, WorkerOptions
from proposers.vllm_speculators import SpeculatorOptions, as_speculator

_HANDOVER_SECONDS = 3.0  # for the routers to switch to new workers before the old workers stop
_PLACING_SECONDS = 900.0  # for a new worker to find room, which may take a new node


class ProposerSet:
    """The active proposers, with the worker pool of each and the trainers of those that learn."""

    def __init__(self, resolved: ResolvedConfig, promote: Promote, on_change: Callable[[], None]) -> None:
        self._resolved, self._promote, self._on_change = resolved, promote, on_change
        self.options: list[ProposerOptions] | None = None
        self.trainers: dict[str, TrainerSupervisor] = {}
        self._pools: dict[str, DraftPool] = {}
        self._fallbacks: dict[str, asyncio.Task[None]] = {}  # by `trainer_key`
        self._specs: dict[str, DraftSpec] = {}  # by the `workers_key` of options with no learned version

    @property
    def proposers(self) -> ProposerWorkers:
        return tuple(
            (o, tuple(self._pools[o.workers_key].workers) if isinstance(o, WorkerOptions) else ())
            for o in self.options or ()
        )

    @property
    def colocated(self) -> tuple[DraftEntry, ...]:
        return tuple((pool.options, pool.spec) for pool in self._pools.values() if pool.options.colocated)

    def fall_back(self, options: WorkerOptions, cause: str) -> bool:
        """Starts a rollback from a learned version that did not load. False if `options` have none."""
        if not (isinstance(options, LearningOptions) and options.learn and options.weights):
            return False
        key = trainer_key(options.model_copy(update={"weights": None}))
        trainer, pending = self.trainers.get(key), self._fallbacks.get(key)
        if trainer and trainer.serving == options.weights and (not pending or pending.done()):
            self._fallbacks[key] = asyncio.create_task(trainer.fall_back(cause, self._promote))
        return True

    async def change(
        self,
        given: Sequence[ProposerOptions],
        versions: Mapping[str, str | None] | None,
        resumed: bool = False,
    ) -> None:
        """Switches to the `given` proposers. After an error, those stopped to make room stay stopped.

        `versions` maps a trainer's key to the learned version to serve, in place of its folder's best. None
        serves every model's original weights. `resumed` is true if these proposers have served before.
        """
        given = list(map(self._as_loaded, given))
        self._check_speculator(given)
        resolved, live = self._resolved, self.options is not None
        workers = [o for o in given if isinstance(o, WorkerOptions)]
        if live or not resolved.wait_for_nodes:
            placement.check_fit(resolved.demands(workers))
        specs = {
            o.workers_key: self._specs.get(o.workers_key) or await describe(o, resolved) for o in workers
        }
        trainers = {
            trainer_key(o): self.trainers.get(trainer_key(o))
            or await asyncio.to_thread(TrainerSupervisor, o, specs[o.workers_key], resolved, resumed)
            for o in workers
            if isinstance(o, LearningOptions) and o.learn
        }
        serving = {
            key: None if versions is None else versions.get(key, each.serving)
            for key, each in trainers.items()
        }
        options = [_with_version(o, serving) for o in given]
        new = {
            o.workers_key: DraftPool(o, specs[base.workers_key], resolved, self._on_change, self.fall_back)
            for base, o in zip(given, options, strict=True)
            if isinstance(o, WorkerOptions) and o.workers_key not in self._pools
        }
        try:
            self._make_room(options, list(new.values()))
            await asyncio.gather(*(pool.start(_PLACING_SECONDS if live else None) for pool in new.values()))
        except BaseException:
            for pool in new.values():
                pool.stop()
            raise
        self._specs = specs
        self._update_trainers(trainers, serving)
        self._install(options, new)

    def _as_loaded(self, options: ProposerOptions) -> ProposerOptions:
        """Reads a head's entry as vLLM's own speculator, if that is how the running target loaded it."""
        speculator, vllm = as_speculator(options), self._resolved.vllm
        return speculator if speculator and vllm and speculator.workers_key == vllm.speculator else options

    def _check_speculator(self, proposers: Sequence[ProposerOptions]) -> None:
        loaded = self._resolved.vllm and self._resolved.vllm.speculator
        for options in proposers:
            if isinstance(options, SpeculatorOptions) and options.workers_key != loaded:
                raise ConfigError(
                    f"{options.label} runs inside vLLM, and the running target has not loaded it. "
                    "Put it in args with backend: vllm, which restarts the target."
                )

    def _make_room(self, options: Sequence[ProposerOptions], new: Sequence[DraftPool]) -> None:
        """Stops the outgoing workers early if the cluster cannot hold them and the new workers at once."""
        old = [pool.options for pool in self._pools.values()]
        added: list[Demand] = [
            (f"new {pool.options.label}", pool.options.actors, pool.options) for pool in new
        ]
        try:
            placement.check_fit([*self._resolved.demands(old), *added])
        except ConfigError:
            if self.options is not None:
                wanted = {o.workers_key for o in options}
                self._install(
                    [o for o in self.options if not isinstance(o, WorkerOptions) or o.workers_key in wanted],
                    {},
                )

    def _update_trainers(
        self, trainers: dict[str, TrainerSupervisor], serving: Mapping[str, str | None]
    ) -> None:
        for key in self.trainers.keys() - trainers.keys():
            self.trainers[key].stop()
        for key, trainer in trainers.items():
            trainer.serving = serving[key]
            if key not in self.trainers:
                trainer.start(self._promote, self._on_change)
        self.trainers = trainers

    def _install(self, options: list[ProposerOptions], new: dict[str, DraftPool]) -> None:
        keys = {o.workers_key for o in options if isinstance(o, WorkerOptions)}
        for key in self._pools.keys() - keys:
            asyncio.get_running_loop().call_later(_HANDOVER_SECONDS, self._pools.pop(key).stop)
        self.options, self._pools = options, self._pools | new
        self._on_change()


def trainer_key(options: LearningOptions) -> str:
    """Options with the same key can keep the same trainer."""
    assert options.learn
    return options.workers_key + options.learn.model_dump_json()


def _with_version(options: ProposerOptions, serving: Mapping[str, str | None]) -> ProposerOptions:
    if isinstance(options, LearningOptions) and options.learn:
        return options.model_copy(update={"weights": serving[trainer_key(options)]})
    return options
