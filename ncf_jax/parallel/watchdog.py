"""Ends this process with a clear message when another one has died or stopped responding.

A collective waits for a frozen peer inside C++, where no exception can reach it, until JAX aborts with a stack
dump. So the processes send each other heartbeats over the connections of the rendezvous, and notice first.
"""

import atexit
import selectors
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from ncf_jax import console
from ncf_jax.errors import lost_process

SECONDS_BETWEEN_HEARTBEATS = 0.25
SECONDS_TO_CLEAN_UP = 2.0
_HEARTBEAT, _GOODBYE = b".", b"!"


def start(connections: dict[int, socket.socket], timeout: float) -> None:
    """Watches the processes behind these connections, which are given by rank."""
    leaving = threading.Event()

    def watch() -> None:
        if cause := _wait_for_loss(connections, timeout, leaving):
            if 0 not in connections:
                # Process 0 tells the others and outlives them, since JAX aborts where its coordinator is gone.
                _broadcast(connections.values(), f"{cause}\n".encode())
                time.sleep(SECONDS_TO_CLEAN_UP)
            console.abort(lost_process(cause))

    def leave() -> None:
        leaving.set()
        _broadcast(connections.values(), _GOODBYE)

    atexit.register(leave)
    threading.Thread(target=watch, name="ncf-watchdog", daemon=True).start()


def _wait_for_loss(
    connections: dict[int, socket.socket], timeout: float, leaving: threading.Event
) -> str | None:
    """What happened to the first process that was lost, or None once this one or all others are done."""
    heard, sent = dict.fromkeys(connections, time.monotonic()), 0.0
    with selectors.DefaultSelector() as selector:
        for rank, peer in connections.items():
            peer.setblocking(False)
            selector.register(peer, selectors.EVENT_READ, rank)
        while heard:
            if time.monotonic() - sent >= SECONDS_BETWEEN_HEARTBEATS:
                _broadcast((connections[rank] for rank in heard), _HEARTBEAT)
                sent = time.monotonic()
            ready = [key.data for key, _ in selector.select(SECONDS_BETWEEN_HEARTBEATS)]
            if leaving.is_set():
                break
            for rank in ready:
                message = _read(connections[rank])
                if _GOODBYE in message:
                    selector.unregister(connections[rank])
                    del heard[rank]
                elif not message:
                    return f"process {rank} has ended"
                elif relayed := message.strip(_HEARTBEAT + b"\n"):
                    return relayed.decode(errors="replace")
                else:
                    heard[rank] = time.monotonic()
            for rank, last in heard.items():
                if time.monotonic() - last > timeout:
                    return f"process {rank} has not responded for {timeout:g} s, which is --peer-timeout"
    return None


def _read(peer: socket.socket) -> bytes:
    try:
        return peer.recv(1 << 16)
    except OSError:
        return b""


def _broadcast(peers: Iterable[socket.socket], message: bytes) -> None:
    for peer in peers:
        with suppress(OSError):
            peer.sendall(message)
