"""Fits a run to this machine: its update rule, its windows, its devices and the place of its tables."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import optax

from ncf_jax.config.derived import EPOCHS_SHARE, HIGHEST_APPEND_RATE, WARM_START_WARMUP
from ncf_jax.config.machine import ResourceConfig
from ncf_jax.config.run import START_ANEW
from ncf_jax.config.training import TrainConfig
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, warn
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS, ShardedTables
from ncf_jax.runs import memory
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.folder import CATCH_UP, CATCH_UP_SGD, CHECKPOINTS, LEAST_SQUARES, REFIT, REFIT_SGD
from ncf_jax.runs.plan import PhasePlan, Plan
from ncf_jax.runs.reranker_fit import LEAST_GAIN, MANY_USERS
from ncf_jax.training import optimizers
from ncf_jax.training.batching import Batching
from ncf_jax.training.feature_slots import bytes_held
from ncf_jax.training.replay import Replay, with_new
from ncf_jax.training.windows import bytes_per_pair

# Updating a row through its id costs about as much as updating this many in a sweep over the table.
ROWS_SWEPT_PER_ID = 3
# Dense tables are exchanged whole, and so many of their numbers cost as much as a sample.
DENSE_NUMBERS_PER_SAMPLE = 400
ITERATIONS, WARM_ITERATIONS = 3, 2
SLOW_ALPHA, SLOW_ITERATIONS = 100, 5  # with so much confidence, it converges more slowly
# With fewer, least squares gains less from a further device than its start costs.
PAIRS_SOLVED_PER_DEVICE = 200_000
SOLVING_SHARE = 0.7  # of the free memory, which least squares may take for the sake of more cores


@dataclass(frozen=True)
class Machine:
    """The devices that a run is planned for, the bytes free on each and on the host, and the `cores` to spread to.

    Cores are only worth devices where the batch is large enough, so under `--devices auto` a CPU counts as one.
    """

    devices: Devices
    free: float
    host_free: float
    cores: int
    resources: ResourceConfig

    @classmethod
    def of(cls, devices: Devices, given: dict[str, Any]) -> "Machine":
        cores, resources = 1, ResourceConfig.pick(given)
        if given.get("devices") == "auto" and devices.hardware.shares_host and devices.count == devices.local:
            cores, devices = devices.count, Devices.take(1)
        return cls(devices, *memory.free_bytes(devices), cores, resources)


@dataclass(frozen=True)
class Planner:
    config: TrainConfig
    split: Split
    net: NeuMF
    custom: Custom
    machine: Machine
    is_warm: bool = False  # whether a new run starts from the weights of another

    def plan(self, stored: Plan | None) -> tuple[Plan, Placement, memory.Estimate]:
        """Decides what a `stored` plan leaves open, or for a new run everything but validation."""
        config, split, machine = self.config, self.split, self.machine
        plan = stored or Plan((), self._touches_few_rows(), machine.resources.data_memory)
        placement = self._place_tables(plan, machine.devices)
        needs = self._estimate(placement, machine.free)
        held, built = bytes_per_pair(split.train, config, bool(self._length), "items" in split.features)
        plan = replace(plan, phases=self._phases(plan, needs.pairs_that_fit(plan.data_memory, held, built)))

        batchings = [Batching(**phase.options["batching"]) for phase in plan.phases if phase.kind == "sgd"]
        data = held * max(batching.pairs_held(len(split.train)) for batching in batchings)
        building = built * max(
            len(split.train) if batching.holds_whole else batching.capacity for batching in batchings
        )
        placement, needs = self._spread(plan, placement, needs.with_data(data, building))
        self._warn_of_waste(plan, placement)
        return plan, placement, needs

    def _phases(self, stored: Plan, fitting: float) -> tuple[PhasePlan, ...]:
        """They follow from the settings, but keep the options that they have been given before."""
        config = self.config
        phases = [stored.phase("start") or _unstored("start", shrinks=not self._solves)]

        def append(phase: PhasePlan, **changes: Any) -> None:
            phases.append(replace(replace(phase, after=phases[-1].name), **changes))

        if self._solves:
            append(
                stored.phase(LEAST_SQUARES)
                or _solving(LEAST_SQUARES, config, config.iterations, self.is_warm)
            )
        search = self._sgd(stored, CHECKPOINTS, ("train",), fitting, config.epochs)
        # Lists take longer with the MLP, so for many users it must gain more than validation's noise.
        margin = LEAST_GAIN * (self._solves and len(self.split.users) >= MANY_USERS)
        append(search, length=config.epochs, patience=config.patience, margin=margin)
        if config.rerank:
            phases.append(_unstored("re-ranker"))
        elif config.preset in ("best", "next") and not self._solves:
            phases.append(_unstored("popularity"))

        if any(len(getattr(self.split, part)) for part in config.refit_parts[1:]):
            if self._solves:
                refit = _solving(REFIT, config, None, is_warm=True)
                append(refit, parts=config.refit_parts, after=LEAST_SQUARES, refits=LEAST_SQUARES)
            else:
                phases.append(replace(phases[0], name="refit-start"))
            name, epochs = REFIT_SGD if self._solves else REFIT, search.options["schedule_epochs"]
            append(self._sgd(stored, name, config.refit_parts, fitting, epochs), refits=CHECKPOINTS)
        unlearnt = [part for part in PARTS[len(config.refit_parts) :] if len(getattr(self.split, part))]
        if config.catch_up and unlearnt:
            phases += self._catch_up(stored, phases, unlearnt, fitting)
        if config.rerank:
            phases.append(_unstored("carts"))
        return tuple(phases)

    def _catch_up(
        self, stored: Plan, before: list[PhasePlan], unlearnt: list[str], fitting: float
    ) -> list[PhasePlan]:
        """Goes on from the evaluated model as an append would: by one more iteration, or by a few short epochs."""
        config, epochs = self.config, max(int(self.config.epochs * EPOCHS_SHARE), 1)
        common: dict[str, Any] = {"parts": PARTS, "catches_up": True}
        if self._solves and self.net.is_factorisation():
            last = [phase.name for phase in before if phase.kind == "least-squares"][-1]
            solving = replace(
                _solving(CATCH_UP, config, 1, is_warm=True), after=last, refits=LEAST_SQUARES, **common
            )
            tuning = self._sgd(stored, CATCH_UP_SGD, PARTS, fitting, epochs)
            return [solving, replace(tuning, length=epochs, after=CATCH_UP, refits=CHECKPOINTS, **common)]
        rate = min(config.learning_rate, HIGHEST_APPEND_RATE if self.net.temperature else math.inf)
        appending = replace(
            self, config=replace(config, learning_rate=rate), split=with_new(self.split, unlearnt)
        )
        steps = appending._sgd(stored, CATCH_UP, PARTS, fitting, epochs)
        options = steps.options | {"new": unlearnt, "warmup": max(config.warmup, WARM_START_WARMUP)}
        after = before[-1].name if before[-1].refits else None
        return [replace(steps, length=epochs, after=after, refits=CHECKPOINTS, options=options, **common)]

    def _sgd(self, stored: Plan, name: str, parts: tuple[str, ...], fitting: float, epochs: int) -> PhasePlan:
        """`epochs` is the length of its schedule."""
        earlier = next((phase for phase in stored.phases if (phase.name, phase.parts) == (name, parts)), None)
        options: dict[str, Any] = (
            dict(earlier.options) if earlier else {"batching": asdict(self._batching(parts, fitting))}
        )
        options["schedule_epochs"] = options.get("schedule_epochs") or epochs
        # The fewer pairs an epoch has, the less its gradients say of all the others.
        share = Batching(**options["batching"]).share_of(
            sum(len(getattr(self.split, part)) for part in parts)
        )
        rate = None if self.custom.optimizer else self.config.learning_rate * share**0.5
        return PhasePlan(
            "sgd", name, parts, options=options | {"learning_rate": options.get("learning_rate") or rate}
        )

    def _spread(
        self, plan: Plan, alone: Placement, needs: memory.Estimate
    ) -> tuple[Placement, memory.Estimate]:
        """Over as many cores as pay, and as take no more than half of the memory that one leaves free."""
        most = int(min(self.machine.cores, self._paying_devices(plan)))
        # With sparse tables each device repeats the whole update, which costs more than sharing the batch saves.
        if most > 1 and (tables := self._place_tables(plan, Devices.take(most)).tables).name != "sparse":
            data, room = needs.parts["data"], (needs.total + needs.free - needs.building) / 2
            for count in range(most, 1, -1):
                placement = Placement(Devices.take(count), tables)
                share = self._estimate(placement, needs.free / count)
                if count * (share.total + data) <= room and self._can_solve(share, placement):
                    return placement, share.with_data(data, needs.building)
        return alone, needs

    def _can_solve(self, share: memory.Estimate, placement: Placement) -> bool:
        """Whether all these virtual devices together leave room to spare in least squares."""
        data = memory.solved_bytes(len(self.split.train), self.net)
        total = placement.devices.count * share.for_least_squares(self.net, placement).total + data
        return not self._solves or total <= SOLVING_SHARE * self.machine.free

    @cached_property
    def _optimizer(self) -> optax.GradientTransformation:
        return self.custom.optimizer_for(self.config)

    @property
    def _solves(self) -> bool:
        return self.config.start == "least-squares"

    @property
    def _length(self) -> int:
        """Of the sequences that a batch consists of, if it does."""
        return 0 if self.net.user_encoder is None else self.net.max_history

    @cached_property
    def _preloaded(self) -> Batching:
        """With memory to spare."""
        return Batching.of(self.split.train.counts(), self.config, length=self._length)

    def _touches_few_rows(self) -> bool:
        """The update rule, which must not depend on the hardware."""
        config, net = self.config, self.net
        if config.tables != "auto":
            return KINDS[config.tables].touched_only
        rows = sum(count for count, _ in net.shapes().values())
        is_large = rows > ROWS_SWEPT_PER_ID * self._preloaded.positives * (2 + config.negatives)
        return is_large and optimizers.fits(self._optimizer, KINDS["sparse"], net)

    def _batching(self, parts: tuple[str, ...], fitting: float) -> Batching:
        config, split, length = self.config, self.split, self._length
        overlap = split.task.by_events and split.part_events
        logs = [split.joined(*parts)] if overlap else [getattr(split, part) for part in parts]
        counts, size = np.sum([pairs.counts() for pairs in logs], axis=0), config.epoch_size
        if split.new is not None:
            size = Replay.of(split, split.joined(*parts), config, bool(length)).size
        if size and size < min(counts.sum(), fitting / 2):
            return Batching.replaying(size, int(counts.sum()), config, fitting, length)
        return Batching.of(counts, config, fitting, length)

    def _place_tables(self, plan: Plan, devices: Devices) -> Placement:
        """The update rule is the run's for ever, but where touched rows live follows the hardware."""
        if (wanted := self.config.tables) == "auto":
            wanted = "sparse" if plan.touched_only else "dense"
            is_spread = plan.touched_only and devices.count > 1
            if is_spread and optimizers.fits(self._optimizer, KINDS["sharded"], self.net):
                wanted = "sharded"
        if KINDS[wanted].touched_only != plan.touched_only:
            rule = "only the rows in each batch" if plan.touched_only else "every row at each step"
            raise ConfigError(f"This run updates {rule}, and --tables {wanted} does not. {START_ANEW}")
        optimizers.require_fit(self._optimizer, KINDS[wanted], self.net)
        tables = ShardedTables(self.config.exchange_precision) if wanted == "sharded" else KINDS[wanted]
        return Placement(devices, tables)

    def _estimate(self, placement: Placement, free: float) -> memory.Estimate:
        sizes = free, self.machine.host_free, bytes_held(self.split.features)
        return memory.Estimate.of(self.net, self._optimizer, self.config, self._preloaded, placement, *sizes)

    def _paying_devices(self, plan: Plan) -> float:
        """With more than this, each spends less time on its share of the batch than on the exchange."""
        numbers = sum(rows * width for rows, width in self.net.shapes().values())
        collective = self.machine.devices.hardware.work_per_collective
        overhead = 3 * collective if plan.touched_only else collective + numbers / DENSE_NUMBERS_PER_SAMPLE
        solving = len(self.split.train) / PAIRS_SOLVED_PER_DEVICE * self._solves
        return max(self._preloaded.work(self.net, self.config) / overhead, solving)

    def _warn_of_waste(self, plan: Plan, placement: Placement) -> None:
        devices, paying = placement.devices, self._paying_devices(plan)
        if devices.count > max(paying, 1):
            size = self._preloaded.positives * (1 + self.config.negatives)
            enough = 1 << int(size * devices.count / paying).bit_length()
            warn(
                f"A batch of {size:,} samples is too small for {devices}, which will spend most of a step exchanging "
                f"gradients. Use fewer --devices, or a --batch-size of about {enough}."
            )
        is_exchanged = placement.tables.name == "sharded" and devices.count > 1
        if self.config.exchange_precision != "float32" and not is_exchanged:
            warn("--exchange-precision has no effect here: it is for sharded tables on several devices.")


def _solving(name: str, config: TrainConfig, iterations: int | None, is_warm: bool) -> PhasePlan:
    """Validating costs more than an iteration, so only a given number of them is logged one by one."""
    cold = SLOW_ITERATIONS if (config.alpha or 0) >= SLOW_ALPHA else ITERATIONS
    steps = 1 if iterations else WARM_ITERATIONS if is_warm else cold
    return PhasePlan(
        "least-squares", name, length=iterations or 1, options={"is_warm": is_warm, "steps": steps}
    )


def _unstored(kind: str, **options: Any) -> PhasePlan:
    return PhasePlan(kind, kind, has_checkpoints=False, options=options)
