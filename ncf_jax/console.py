"""Notes and progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

SECONDS_BETWEEN_LINES = 30.0

_quiet = ContextVar("quiet", default=False)
_primary = True

# Takes the amount done so far and a short remark, such as a rate.
Advance = Callable[[float, str], None]


@contextmanager
def silenced(quiet: bool = True) -> Iterator[None]:
    """Hides notes and progress within the block. Warnings still show."""
    token = _quiet.set(quiet or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def mark_secondary() -> None:
    """Hides notes and progress from now on, because the primary process shows them."""
    global _primary
    _primary = False


def is_primary() -> bool:
    return _primary


def note(text: str) -> None:
    if _primary and not _quiet.get():
        print(text, file=sys.stderr, flush=True)


def abort(message: str) -> NoReturn:
    """Ends the process at once, from any thread. At an ordinary exit JAX would wait for the other processes."""
    try:
        print(f"error: {message}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Shows how far a job is and the time left. Off a terminal, short jobs print nothing."""
    if _quiet.get() or not _primary or not sys.stderr.isatty():
        yield _plain_lines(label, total, done)
        return

    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[remark]}", markup=False),
        bars.TimeRemainingColumn(),
        bars.TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done, remark="")
        yield lambda amount, remark: bar.update(task, completed=amount, remark=remark)


def _plain_lines(label: str, total: float, first: float) -> Advance:
    started = printed = time.monotonic()

    def advance(done: float, remark: str) -> None:
        nonlocal printed
        now = time.monotonic()
        if now - printed >= SECONDS_BETWEEN_LINES and first < done < total:
            printed = now
            left = duration((now - started) * (total - done) / (done - first))
            note(f"{label}: " + ", ".join(filter(None, [f"{done / total:.0%}", remark, f"{left} left"])))

    return advance
