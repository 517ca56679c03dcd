"""Many steps in one call: the sampler and the train step, compiled together."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.models.network import NeuMF
from ncf_jax.training.batch import Batch
from ncf_jax.training.loader import Loader
from ncf_jax.training.plan import Plan
from ncf_jax.training.sampler import Sampler, Window
from ncf_jax.training.state import TrainState
from ncf_jax.training.step import TrainStep

# A call should dwarf its own cost, yet end soon enough for a signal to be answered. On a CPU that cost is
# mostly the page faults of fresh scratch memory.
WORK_PER_CALL_ON_CPU, WORK_PER_CALL_ON_ACCELERATOR = 2**20, 2**26
# A call's batches are all in memory at once.
MOST_STEPS_PER_CALL, MOST_SAMPLES_PER_DEVICE = 1024, 2**23


class Trainer:
    """Advances a state through the plan. The host only counts along: the state says where it stands."""

    def __init__(
        self, step: TrainStep, state: TrainState, train: Pairs, config: TrainConfig, plan: Plan
    ) -> None:
        self.plan, self.step = plan, step
        self.samples_per_epoch = len(train) * (1 + config.negatives)
        self.loader = Loader(train, step.objective.net.num_items, config, plan, state.placement.devices)
        self.sampler = Sampler(step.objective.net.num_items, config.negatives, config.shared_negatives)
        self._devices = devices = state.placement.devices
        work = WORK_PER_CALL_ON_CPU if devices.on_cpu else WORK_PER_CALL_ON_ACCELERATOR * devices.count
        fitting = MOST_SAMPLES_PER_DEVICE * devices.count // (plan.positives * (1 + config.negatives))
        affordable = int(work / _work(step.objective.net, state, config, plan))
        most = max(min(affordable, fitting, MOST_STEPS_PER_CALL), 1)
        self.steps_per_call = -(-plan.steps_per_window // -(-plan.steps_per_window // most))

        self._full_call = self._steps(self.steps_per_call)
        axes = state.axes()
        self._call = devices.pmap(self._on_device, (axes, None, 0), (axes, None), donate=True)

    def advance(self, state: TrainState, window: Window) -> tuple[TrainState, Array]:
        """Takes `steps_per_call` steps, or those that are left of the window, and gives the sum of their losses."""
        return self._call(state, window, self._full_call)

    def warm_up(self, state: TrainState, window: Window) -> TrainState:
        """Compiles by a call that takes no step, so that the first epoch's time is training alone."""
        return jax.block_until_ready(self._call(state, window, self._steps(0))[0])

    def lower(self, state: TrainState, window: Window) -> jax.stages.Lowered:
        return self._call.lower(state, window, self._full_call)

    def steps_from(self, step: int) -> int:
        return min(self.steps_per_call, self.plan.steps_per_window - step % self.plan.steps_per_window)

    def draw(self, window: Window, seed: Array, step: Array) -> Batch:
        """On a device: its part of the batches of one call."""
        return self.sampler.draw(self.plan, window, seed, step, self.steps_per_call)

    def _steps(self, count: int) -> Array:
        return self._devices.put(np.full(self._devices.local, count, np.int32), axis=0)

    def _on_device(self, state: TrainState, window: Window, most: Array) -> tuple[TrainState, Array]:
        # Drawing for the whole call at once turns thousands of tiny operations into a few long ones.
        batches = self.draw(window, state.seed, state.step)

        def one_step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            state, loss = self.step.on_device(carry[0], jax.tree.map(lambda each: each[index], batches))
            return state, carry[1] + loss

        # A loop with a run-time bound, so that a window's last and shorter call needs no second program.
        left = self.plan.steps_per_window - state.step % self.plan.steps_per_window
        return lax.fori_loop(0, jnp.minimum(most, left), one_step, (state, jnp.float32(0)))


def _work(net: NeuMF, state: TrainState, config: TrainConfig, plan: Plan) -> float:
    """Roughly what a step costs, in samples of a small NeuMF."""
    network = net.hidden_units() / 64
    own = (1 + config.negatives) * max(network, 1)
    shared = config.shared_negatives * max(network, 1 / 32)
    swept = 0 if state.placement.tables.touched_only else net.num_users + net.num_items
    return plan.positives * (own + shared) + swept / 32
