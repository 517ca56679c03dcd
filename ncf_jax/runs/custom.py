"""A user's own scorer, optimizer and loss. A run stores their output on a fixed test input, and never their code."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ncf_jax.config.training import TrainConfig
from ncf_jax.errors import ConfigError
from ncf_jax.models.losses import Loss
from ncf_jax.models.network import NeuMF
from ncf_jax.training.optimizers import named, probe_values, trial


@dataclass(frozen=True)
class Custom:
    model: nn.Module | None = None
    optimizer: optax.GradientTransformation | None = None
    loss: Loss | None = None

    @classmethod
    def take_from(cls, settings: dict[str, Any]) -> "Custom":
        """Removes from `settings` what is an object and not a name."""
        checks = {
            "model": (lambda value: isinstance(value, nn.Module), "an instance of a Flax module"),
            "optimizer": (
                lambda value: isinstance(value, optax.GradientTransformation),
                "an optax optimizer",
            ),
            "loss": (callable, "a function of a positive's score and its negatives' scores"),
        }
        own = {name: settings.pop(name) for name in checks if not isinstance(settings.get(name, ""), str)}
        for name, value in own.items():
            if value is not None and not checks[name][0](value):
                raise ConfigError(f"{name}= must be a name or {checks[name][1]}, not {value!r}.")
        if isinstance(own.get("model"), NeuMF):
            raise ConfigError(
                "model= takes a scorer, without the tables. For a NeuMF, give factors= and layers=."
            )
        return cls(**own)

    def optimizer_for(self, config: TrainConfig, steps: int = 1) -> optax.GradientTransformation:
        return self.optimizer or named(config, steps)

    def signatures(self, net: NeuMF) -> dict[str, Any]:
        signatures = {}
        if self.model is not None:
            shapes = jax.eval_shape(net.init_scorer, jax.random.key(0))
            network = jax.tree.map(
                lambda leaf: (0.3 * probe_values(leaf.shape, 0)).astype(leaf.dtype), shapes
            )
            (_, user_width), (_, item_width) = net.shapes().values()
            with jax.default_matmul_precision("highest"):
                scores = jax.jit(net.score)(
                    network, probe_values((2, user_width), 1), probe_values((3, item_width), 2)
                )
            signatures["model"] = _signature(type(self.model).__name__, scores)
        if (optimizer := self.optimizer) is not None:
            shapes = jax.eval_shape(net.init_scorer, jax.random.key(0))

            def tree(moment: int) -> dict[str, Any]:
                tables = {name: probe_values((4, width), moment) for name, (_, width) in net.shapes().items()}
                return tables | {
                    "network": jax.tree.map(lambda leaf: probe_values(leaf.shape, moment), shapes)
                }

            updates = jax.jit(lambda: trial(optimizer, tree))()
            sizes = [[np.abs(step[name]).mean() for name in net.shapes()] for step in updates]
            signatures["optimizer"] = _signature("an optax optimizer", sizes)
        if self.loss is not None:
            losses = jax.vmap(self.loss)(
                jnp.array(probe_values((3,), 0)), jnp.array(2 * probe_values((3, 4), 1))
            )
            if np.shape(losses) != (3,):
                raise ConfigError(
                    "loss= must give one number for a positive's score and its negatives' scores."
                )
            signatures["loss"] = _signature(getattr(self.loss, "__name__", "a function"), losses)
        return signatures

    def require_same(self, stored: dict[str, Any], net: NeuMF, names: Collection[str]) -> None:
        given = self.signatures(net)
        for name in names:
            if name in stored and name not in given:
                raise ConfigError(
                    f"This run was trained with its author's own {name} ({stored[name]['name']}), and code is "
                    f"never loaded from a run. In Python, pass it again as {name}=."
                )
            if name in given and not (name in stored and _alike(given[name]["probe"], stored[name]["probe"])):
                was = stored[name]["name"] if name in stored else "a built-in one"
                raise ConfigError(
                    f"{name}= does not behave like the {name} that this run was trained with ({was}). "
                    "Pass that one, or train a new run."
                )


def _signature(name: str, probe: Any) -> dict[str, Any]:
    return {"name": name, "probe": np.nan_to_num(np.asarray(probe, np.float32)).ravel().tolist()}


def _alike(first: list[float], second: list[float]) -> bool:
    """With room for another device's arithmetic."""
    return bool(np.allclose(first, second, rtol=1e-2, atol=1e-3 * max(map(abs, second))))
