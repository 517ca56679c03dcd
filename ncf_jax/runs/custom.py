"""A user's own scorer, encoder, optimizer and loss. A run stores their output on a fixed input, never their code."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ncf_jax.config.run import Config
from ncf_jax.config.serving import OWN_MODULES
from ncf_jax.config.settings import flag
from ncf_jax.config.training import ModelConfig, TrainConfig
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError
from ncf_jax.models import modules, network
from ncf_jax.models.encoders import PoolEncoder, RecurrentEncoder
from ncf_jax.models.losses import Loss
from ncf_jax.models.modules import Params, probe_values
from ncf_jax.models.network import NeuMF
from ncf_jax.models.towers import ENCODER
from ncf_jax.training.optimizers import named, trial

MODULES = ("model", "user_encoder")
_MODULE = (
    lambda value: isinstance(value, nn.Module),
    "an instance of a Flax Linen module (for NNX, flax.nnx.bridge.to_linen(YourClass, ...))",
)
_CHECKS = dict.fromkeys(OWN_MODULES, _MODULE) | {
    "optimizer": (lambda value: isinstance(value, optax.GradientTransformation), "an optax optimizer"),
    "loss": (callable, "a function of a positive's score and its negatives' scores"),
}


@dataclass(frozen=True)
class Custom:
    model: nn.Module | None = None
    user_encoder: nn.Module | None = None
    optimizer: optax.GradientTransformation | None = None
    loss: Loss | None = None
    reranker: nn.Module | None = None  # whose output its own stored file checks

    @classmethod
    def take_from(cls, settings: dict[str, Any]) -> "Custom":
        """Removes from `settings` what is an object and not a name."""
        own = {name: settings.pop(name) for name in _CHECKS if not isinstance(settings.get(name, ""), str)}
        for name, value in own.items():
            if value is not None and not _CHECKS[name][0](value):
                found = type(value).__name__ if len(repr(value)) > 80 else repr(value)
                raise ConfigError(f"{name}= must be a name or {_CHECKS[name][1]}, not {found}.")
        if isinstance(own.get("model"), NeuMF):
            raise ConfigError(
                "model= takes a scorer, without the tables. For a NeuMF, give factors= and layers=."
            )
        if own.get("reranker"):
            settings.setdefault("rerank", True)
        return cls(**own)

    @staticmethod
    def choices(offered: Mapping[str, Any], stored: dict[str, Any]) -> list[dict[str, Any]]:
        """Where one module or a list of each kind is offered to several runs: the ways to give a run what it needs."""
        needed = {
            name: own if isinstance(own, list) else [own] for name, own in offered.items() if name in stored
        }
        return [dict(zip(needed, choice, strict=True)) for choice in itertools.product(*needed.values())]

    def net(self, config: ModelConfig, split: Split) -> NeuMF:
        sizes, ordered = (len(split.users), len(split.items)), split.train.times is not None
        net = network.build(config, *sizes, self.model, self.user_encoder, ordered=ordered)
        return net.clone(features=split.feature_shapes())

    def optimizer_for(self, config: TrainConfig, steps: int = 1) -> optax.GradientTransformation:
        return self.optimizer or named(config, steps)

    def encoder_rate(self, config: Config) -> float:
        """What the updates of the encoder's matrices are multiplied by. A recurrent one applies its `rate` itself."""
        rate, is_given = config.model.encoder_rate, config.origins.get("encoder_rate") == "given"
        if self.user_encoder is None:
            return rate if is_given and config.model.user_encoder == "pool" else 1.0
        if isinstance(self.user_encoder, RecurrentEncoder | PoolEncoder):
            return rate / getattr(self.user_encoder, "rate", 1.0) if is_given else 1.0
        return rate

    @jax.default_matmul_precision("highest")
    def signatures(self, net: NeuMF) -> dict[str, Any]:
        if self == Custom():
            return {}
        signatures, outline = {}, net.outline()
        dense = {name: outline[name] for name in outline if name not in net.tables()}
        weights = jax.tree.map(lambda leaf: (0.3 * probe_values(leaf.shape, 0)).astype(leaf.dtype), dense)
        if self.model is not None:
            users, items = probe_values((2, net.widths()[0]), 1), probe_values((3, net.widths()[1]), 2)
            signatures["model"] = _signature(
                modules.name_of(self.model), jax.jit(net.score)(weights["network"], users, items)
            ) | _in_training(self.model, weights["network"], users[0], items)
        if self.user_encoder is not None:
            signatures["user_encoder"] = _signature(
                modules.name_of(self.user_encoder), _causal_output(net, weights)
            ) | _in_training(
                self.user_encoder, weights[ENCODER], net.example_history(jnp.arange(net.max_history))
            )
        if (optimizer := self.optimizer) is not None:

            def tree(moment: int) -> Params:
                tables = {name: probe_values((4, width), moment) for name, (_, width) in net.shapes().items()}
                return tables | jax.tree.map(lambda leaf: probe_values(leaf.shape, moment), dense)

            updates = jax.jit(lambda: trial(optimizer, tree))()
            sizes = [[np.abs(step[name]).mean() for name in net.shapes()] for step in updates]
            signatures["optimizer"] = _signature("an optax optimizer", sizes)
        if self.loss is not None:
            losses = jax.vmap(self.loss)(
                jnp.array(probe_values((3,), 0)), jnp.array(2 * probe_values((3, 4), 1))
            )
            if not isinstance(losses, jax.Array) or losses.shape != (3,):
                raise ConfigError(
                    "loss= must give one number for a positive's score and its negatives' scores."
                )
            signatures["loss"] = _signature(getattr(self.loss, "__name__", "a function"), losses)
        if self.reranker is not None:
            signatures["reranker"] = _signature(modules.name_of(self.reranker), [0])
        return signatures

    def require_same(self, stored: dict[str, Any], net: NeuMF, *, resuming: bool = False) -> None:
        """Weights need only the same modules. Resuming needs all of the code, and the same behaviour in training."""
        given, probes = self.signatures(net), ("probe", "training", "losses") if resuming else ("probe",)
        for name in _CHECKS if resuming else OWN_MODULES:
            if name in stored and name not in given:
                raise ConfigError(
                    f"This run was trained with its author's own {name} ({stored[name]['name']}), and code is "
                    f"never loaded from a run. Name it as {flag(name)} MODULE:NAME, or in Python pass it again "
                    f"as {name}=."
                )
            if name not in given:
                continue
            if name not in stored or not all(
                _alike(given[name][key], stored[name][key]) for key in probes if key in stored[name]
            ):
                was = stored[name]["name"] if name in stored else "a built-in one"
                raise ConfigError(
                    f"{name}= does not behave like the {name} that this run was trained with ({was}). "
                    "Pass that one, or train a new run."
                )


def _causal_output(net: NeuMF, weights: Params) -> Array:
    """The encoder's output for two short histories, after checking that it sees only what it may."""
    assert net.user_encoder is not None
    encoder, events = net.user_encoder, np.arange(net.max_history)
    second = min(2, net.max_history - 1)  # where the second user starts
    positions = jnp.where(events < second, events, events - second)

    @jax.jit
    def output(seeds: Array) -> Array:
        return modules.call(encoder, weights[ENCODER], None, net.example_history(positions, seeds))[0]

    expected = np.asarray(output(events))
    for changed, kept, fault in (
        (events > second, events <= second, "a later event, which it would learn to copy"),
        (
            events < second,
            events >= second,
            "the events of the user before, which end where history.positions is 0",
        ),
    ):
        if not _alike(np.asarray(output(events + 1001 * changed))[kept].ravel(), expected[kept].ravel()):
            raise ConfigError(
                f"The user encoder's output for an event depends on {fault}. history.mask() says which events "
                "each may see."
            )
    return jnp.asarray(expected[:4])


def _in_training(module: nn.Module, params: Params, *arguments: Any) -> dict[str, list[float]]:
    """The module's first outputs and its sown losses in training mode, under a fixed key."""
    key = jax.random.key(0, impl="threefry2x32")
    output, losses = jax.jit(partial(modules.call, module))(params, key, *arguments)
    return {"training": _as_list(output[:4]), "losses": _as_list(losses)}


def _signature(name: str, probe: Any) -> dict[str, Any]:
    return {"name": name, "probe": _as_list(probe)}


def _as_list(values: Any) -> list[float]:
    return np.nan_to_num(np.asarray(values, np.float32)).ravel().tolist()


def _alike(first: Any, second: Any) -> bool:
    """With room for another device's arithmetic."""
    return len(first) == len(second) and np.allclose(
        first, second, rtol=1e-2, atol=1e-3 * max(map(abs, second))
    )
