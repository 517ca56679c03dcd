"""The `ncf` command: results to stdout, progress and warnings to stderr, and a user's mistake exits with 2."""

import ctypes
import json
import mmap
import os
import platform
import re
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ncf_jax import console, files
from ncf_jax.cli import compiled, own_code, parser
from ncf_jax.errors import NcfError, NcfWarning, StorageError

# How Gloo and NCCL word a peer that is gone, as opposed to a fault of the set-up.
_LOST_PEER = r"(?i)connection (closed|reset)|broken pipe|remote process exited"
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with _cleaning_up_on_signals(), _flushing_stdout():
            flags = vars(parser.build().parse_args(arguments))
            with warnings.catch_warnings(), console.silenced(flags.pop("quiet", False)):
                warnings.simplefilter("always", NcfWarning)
                warnings.showwarning = _show_warning
                return _run(flags.pop("command"), flags.pop("json", False), flags)
    except NcfError as error:
        cause = str(error)
    except MemoryError:
        cause = "Memory ran out. Nothing stored was harmed. Free some, and try again."
    except UnicodeEncodeError as error:
        cause = (
            f"{error.object[error.start : error.end]!a} cannot be written in {error.encoding}. "
            "Use a UTF-8 locale, and check the ids and names that you typed."
        )
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has had enough, as `head` does
        return 128 + signal.SIGPIPE
    except (RuntimeError, ValueError) as error:
        if not (message := describe_collective_failure(str(error))):
            raise
        console.abort(message)
    print(f"error: {cause}", file=sys.stderr)
    return 2


def describe_collective_failure(error: str) -> str | None:
    """What to tell the user if this error came from Gloo or NCCL, which carry the collectives."""
    if not (library := re.search(r"Gloo|NCCL", error)):
        return None
    cause = " ".join(error.split())
    if re.search(_LOST_PEER, cause):
        return f"Lost another process ({cause}). Start all again: a run resumes."
    advice = {
        "Gloo": "Check that each host's name resolves there to an address that the others can reach.",
        "NCCL": "Run again with NCCL_DEBUG=INFO to see why. Common causes are a full GPU, two processes on "
        "one GPU, a small /dev/shm in a container, and a wrong NCCL_SOCKET_IFNAME.",
    }
    return f"The devices could not communicate ({cause}). {advice[library[0]]}"


def _run(name: str, as_json: bool, flags: dict[str, Any]) -> int:
    from ncf_jax.cli import commands

    compiled.enable()
    if "jax" not in sys.modules:
        _tune_process(name, flags)
    if "coordinator" in flags and sys.stdout is sys.__stdout__:
        # Gloo reports each connection on the C library's stdout, where only results belong.
        sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
        _discard(1)
    result = getattr(commands, name)(**own_code.import_named(name, flags))
    if console.is_primary() and (as_json or result.text):
        print(json.dumps(result.json) if as_json else result.text)
    return int(result.status)


def _tune_process(command: str, flags: dict[str, Any]) -> None:
    """What the command may do because it owns its process, and the library may not."""
    if command not in ("train", "update", "profile"):
        # JAX would reserve three quarters of a GPU, on which a run may be training.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    elif platform.libc_ver()[0] == "glibc":
        _use_huge_pages()
    is_chosen = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.getenv("XLA_FLAGS", "")
    # LLVM unrolls the loops over a narrow layer before it would vectorise them, which costs a quarter of a step.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling")
    if (
        command in ("train", "update", "profile", "evaluate", "recommend", "similar", "audience")
        and not is_chosen
    ):
        flags.setdefault("devices", "auto")


def _use_huge_pages() -> None:
    """Makes `malloc` take everything from one heap of huge pages, and keep what is freed for the next call.

    Otherwise each call faults its scratch memory in anew, and nearly each row of a large table misses the TLB.
    """
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
        libc.mallopt(option, value)
    # Only addresses are reserved. They keep the advice after they are freed.
    size = ctypes.c_size_t(os.sysconf("SC_PHYS_PAGES") * 3 // 4 * mmap.PAGESIZE)
    if heap := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(heap - heap % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.malloc(1 << 24)  # behind them, so that trimming the heap frees their pages and keeps the advice
        libc.free(ctypes.c_void_p(heap))


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Lets SIGTERM and SIGHUP unwind the stack, which removes unfinished files, before they end the process."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1 or sys.exception() is None:  # a repeated signal must not cut the clean-up short
            raise SystemExit(128 + number)

    fatal = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    handled = [number for number in fatal if signal.getsignal(number) is signal.SIG_DFL]
    for number in handled:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _flushing_stdout() -> Iterator[None]:
    """Reports a failure to write the results here, where Python would print a traceback at exit."""
    try:
        try:
            yield
        finally:
            print(end="", flush=True)
    except OSError as error:
        if not isinstance(error, BrokenPipeError) and error.errno not in files.NO_ROOM:
            raise
        _discard(sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise StorageError(
            f"Cannot write the output: {error.strerror}. Free some space and run the same command again."
        ) from error


def _discard(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if not compiled.clear_if_damaged(str(message)) and console.is_primary():
        print(f"warning: {message}", file=sys.stderr, flush=True)
