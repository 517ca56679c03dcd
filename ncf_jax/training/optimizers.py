"""Optimizers by name, and the probe that tells whether one may work on touched rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ncf_jax.config.training import TrainConfig
from ncf_jax.errors import ConfigError
from ncf_jax.models.modules import Params, probe_values
from ncf_jax.models.network import NeuMF
from ncf_jax.models.towers import DENSE, ENCODER
from ncf_jax.parallel.tables import Tables

# An Adagrad step shrinks with the root of the row's updates so far, so the tables need a multiple of Adam's rate.
ROW_RATE = 10.0


def scale_by_row_rss(scale: float) -> optax.GradientTransformation:
    """Adagrad with one number of state for each row: the sum over all steps of its mean squared gradient."""

    def init(tables: Params) -> Params:
        return jax.tree.map(lambda table: jnp.zeros(table.shape[:-1]), tables)

    def update(grads: Params, sums: Params, _: Params | None = None) -> tuple[Params, Params]:
        sums = jax.tree.map(lambda total, grad: total + jnp.mean(grad**2, axis=-1), sums, grads)
        rates = jax.tree.map(lambda total: scale * lax.rsqrt(total + 1e-16), sums)
        return jax.tree.map(lambda grad, rate: grad * rate[..., None], grads, rates), sums

    return optax.GradientTransformation(init, update)


def rowwise_adagrad(rate: optax.ScalarOrSchedule, b2: float = 0.999) -> optax.GradientTransformation:
    """For the tables, with Adam for all other weights."""
    parts = {"tables": scale_by_row_rss(ROW_RATE), "others": optax.scale_by_adam(b2=b2)}
    both = optax.partition(
        parts, lambda params: {name: "others" if name in DENSE else "tables" for name in params}
    )
    return optax.chain(both, optax.scale_by_learning_rate(rate))


OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": optax.adam,
    "adamw": optax.adamw,
    # Gradients are means over the batch, and would be lost beside the usual start of 0.1 and epsilon of 1e-7.
    "adagrad": partial(optax.adagrad, initial_accumulator_value=0.0, eps=1e-16),
    "rowwise-adagrad": rowwise_adagrad,
    "rmsprop": partial(optax.rmsprop, eps_in_sqrt=False),
    "momentum": partial(optax.sgd, momentum=0.9),
    "sgd": optax.sgd,
}
FINAL_RATE = 0.02  # where the cosine ends, as a share of its peak: above zero, so that a run can go on


class Tested(optax.GradientTransformation):
    """One of ours, which the tests have probed, so that a start need not."""


def named(config: TrainConfig, steps: int) -> optax.GradientTransformation:
    """The configured optimizer on a schedule of `steps` steps, beyond which it keeps its final rate."""
    warmup = int(config.warmup * steps)
    after = optax.constant_schedule(config.learning_rate)
    if config.schedule == "cosine":
        after = optax.cosine_decay_schedule(config.learning_rate, max(steps - warmup, 1), FINAL_RATE)
    rising = optax.linear_schedule(config.learning_rate / (warmup + 1), config.learning_rate, max(warmup, 1))
    schedule = optax.join_schedules([rising, after], [warmup]) if warmup else after
    options = {"b2": config.beta2} if config.optimizer in ("adam", "adamw", "rowwise-adagrad") else {}
    options |= {"weight_decay": config.weight_decay} if config.optimizer == "adamw" else {}
    return Tested(*OPTIMIZERS[config.optimizer](schedule, **options))


def with_encoder_rate(optimizer: optax.GradientTransformation, rate: float) -> optax.GradientTransformation:
    """Multiplies the updates of the user encoder's matrices. The state stays that of `optimizer`."""

    def update(*arguments: Any) -> Any:
        updates, state = optimizer.update(*arguments)
        scaled = jax.tree.map(lambda step: step * rate if step.squeeze().ndim > 1 else step, updates[ENCODER])
        return updates | {ENCODER: scaled}, state

    return optimizer if rate == 1 else optax.GradientTransformation(optimizer.init, update)


def require_fit(optimizer: optax.GradientTransformation, tables: Tables, net: NeuMF) -> None:
    if not fits(optimizer, tables, net):
        spread = (
            " or, like clipping by global norm, on other devices' rows" if tables.axis is not None else ""
        )
        raise ConfigError(
            f"This optimizer cannot work on {tables.name} tables: its update of a row depends on rows outside "
            f"the batch, as in Adafactor, LAMB, LARS and Muon{spread}. Use --tables dense, or an optimizer "
            "such as Adam, AdamW, Adagrad, RMSProp or SGD."
        )


def fits(optimizer: optax.GradientTransformation, tables: Tables, net: NeuMF) -> bool:
    """Whether some rows get the same updates alone as inside a larger table.

    In the larger table each row's columns are also turned by a different amount, which changes nothing
    for an optimizer that treats rows apart. With sharded tables the other rows have gradients too.
    """
    if not tables.touched_only or isinstance(optimizer, Tested):
        return True
    touched, others = 8, 200
    outline, widths = net.outline(), {name: width for name, (_, width) in net.shapes().items()}
    dense = {name: outline[name] for name in outline if name not in widths}

    def turned(rows: jax.Array) -> jax.Array:
        return jax.vmap(jnp.roll)(rows, jnp.arange(len(rows)))

    def alone(moment: int) -> Params:
        rows = {name: probe_values((touched, width), moment) for name, width in widths.items()}
        return jax.tree.map(lambda leaf: probe_values(leaf.shape, moment), dense) | rows

    def inside(moment: int) -> Params:
        size, tree = 3.0 * (moment == 0 or tables.axis is not None), alone(moment)
        return tree | {
            name: jnp.vstack([turned(tree[name]), size * probe_values((others, width), moment)])
            for name, width in widths.items()
        }

    states = jax.tree.leaves(optimizer.init(alone(0)), is_leaf=_accumulates)
    if any(map(_accumulates, states)):
        return False
    expected, found = jax.jit(lambda: (trial(optimizer, alone), trial(optimizer, inside)))()
    return all(
        np.allclose(turned(small[name]), large[name][:touched], rtol=1e-3, atol=1e-4 * abs(small[name]).max())
        for small, large in zip(expected, found, strict=True)
        for name in widths
    )


def _accumulates(state: Any) -> bool:
    """Gradients saved up for a later step would be applied only to the rows that this later step touches."""
    return isinstance(state, optax.MultiStepsState | optax.ApplyEvery)


def trial(optimizer: optax.GradientTransformation, tree: Callable[[int], Params]) -> list[Params]:
    """The updates of three steps at the parameters `tree(0)`, with the gradients `tree(1)` to `tree(3)`."""
    params = jax.tree.map(jnp.asarray, tree(0))
    state, history = optimizer.init(params), []
    for moment in (1, 2, 3):
        grads = jax.tree.map(
            lambda grad, moment=moment: jnp.asarray(grad) * 10.0 ** (4 - 2 * moment), tree(moment)
        )
        updates, state = optimizer.update(grads, state, params)
        history.append(updates)
    return history
