"""Turns Ctrl-C and SIGTERM into a request to stop at the next safe moment."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields the signals received so far. A second Ctrl-C is not deferred."""
    received: list[int] = []

    def receive(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, receive) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def ending(received: list[int]) -> BaseException:
    """What the signal would have meant. A process that stops for another's sake ends as if terminated."""
    return KeyboardInterrupt() if signal.SIGINT in received else SystemExit(128 + signal.SIGTERM)
