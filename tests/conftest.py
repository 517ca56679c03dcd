import hashlib
import os
from pathlib import Path

import jax
import pytest
from filelock import FileLock

import ncf_jax as ncf
from ncf_jax.cli.main import main
from ncf_jax.parallel.devices import Devices

# Most of the suite's time is compiling. These flags spare the code generator's passes and leave XLA's own as they are.
QUICK_CODEGEN = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),  # later ones lack the flag
]
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_CODEGEN))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share any GPU
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """One that all workers share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if os.getenv("PYTEST_XDIST_WORKER") else base


@pytest.fixture(scope="session", autouse=True)
def compiled_programs(common_folder):
    """One compilation cache for all workers and subprocesses."""
    folder = os.getenv("JAX_COMPILATION_CACHE_DIR", common_folder / "compiled")
    for name, value in [
        ("compilation_cache_dir", str(folder)),
        ("persistent_cache_min_compile_time_secs", 0),
    ]:
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(scope="session", autouse=True)
def enough_devices():
    """A CPU stands in for eight devices. On GPUs, a test that asks for more than there are is skipped."""
    take = Devices.take

    def take_or_skip(count=None):
        if isinstance(count, int) and count > jax.local_device_count():
            pytest.skip(f"needs {count} GPUs")
        return take(count)

    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() != "cpu":
            patch.setattr(Devices, "take", take_or_skip)
        yield


@pytest.fixture(scope="session")
def shared_folder():
    if not os.getenv("NCF_SHARED"):
        pytest.skip("NCF_SHARED does not name the folder with real data")
    return Path(os.environ["NCF_SHARED"]).resolve()


@pytest.fixture(scope="session")
def log():
    return ncf.demo(users=200, items=120, interactions=4000)


@pytest.fixture(scope="session")
def small():
    """Settings under which gradient steps alone learn `log` in a moment."""
    return {
        "preset": "fast",
        "catch_up": False,
        "start": "random",
        "factors": 8,
        "layers": (16, 8, 4),
        "batch_size": 500,
        "epochs": 4,
        "devices": 1,
        "quiet": True,
    }


@pytest.fixture(scope="session")
def trained(log, small, common_folder):
    """`trained(**settings)` gives the folder of a finished run, which all workers share and none may change."""

    def run(**settings):
        key = repr(sorted((small | settings).items()))
        folder = common_folder / f"run-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
        with FileLock(folder.with_suffix(".lock")):
            if not (done := folder.with_suffix(".done")).exists():
                ncf.train(log, folder, **small | settings)
                done.touch()
        return folder

    return run


@pytest.fixture(scope="session")
def stored():
    """`stored(run)` gives every array of a run's newest checkpoint, read with Orbax alone."""

    def read(run, folder="checkpoints", step=None):
        import numpy as np
        import orbax.checkpoint as ocp

        arrays = {}
        for path in sorted(
            max((Path(run) / folder).glob(f"step-{step:010d}" if step else "step-*")).glob("part-*")
        ):
            for group, named in ocp.PyTreeCheckpointer().restore(path).items():
                for name, values in named.items():
                    key = f"{group}/{name}"
                    arrays[key] = (
                        np.concatenate([arrays[key], values]) if key in arrays else np.asarray(values)
                    )
        return arrays

    return read


@pytest.fixture
def command(capsys):
    """`command("train", ...)` runs the command line in this process, and gives its status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def compilations():
    """A list that grows whenever JAX lowers a program, cached or not."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def ranking_programs():
    """Gives the programs that serve and evaluate a model, lowered from shapes alone: no table is allocated."""
    from ncf_jax.data.pairs import Pairs
    from ncf_jax.models.fast_paths import FastPaths
    from ncf_jax.ranking.ranker import Excluded, Ranker
    from ncf_jax.ranking.retrieval import search_by_bounds

    def lower(net, placement, k=10):
        def shaped(*shape, dtype="float32"):
            return jax.ShapeDtypeStruct(shape, dtype)

        (user_width, item_width), count, devices = net.widths(), net.num_items, placement.devices
        rows = (count,) if placement.tables.axis is None else (devices.local, -(-count // devices.count))
        weights = shaped(*rows, item_width), net.outline()["network"]
        ranker = Ranker.of(net, placement, FastPaths.of(net))
        size, lines = ranker.users_per_call(k), ranker._lines_per_call(50) * devices.count
        top = (
            *weights,
            shaped(size, user_width),
            shaped(dtype="int32"),
            Excluded.of(Pairs.of([], [], 0), size),
        )
        pairs = *weights, shaped(lines, user_width), shaped(lines, 50, dtype="int32")
        return {
            "top_k": ranker.program(ranker._top, 4, k=k, evaluating=False).lower(
                *top, shaped(count, dtype="bool")
            ),
            "competitors": ranker.program(ranker._top, 4, k=k, evaluating=True).lower(*top, None),
            "pair_scores": ranker.program(ranker._lines, 2).lower(*pairs),
            "bounds": ranker.program(search_by_bounds, 2, ranker=ranker, depth=29 * k, groups=87 * k).lower(
                *weights, shaped(devices.hardware.bounds_tile[0], user_width), shaped(count, dtype="bool")
            ),
        }

    return lower
