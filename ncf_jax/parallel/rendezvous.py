"""Makes sure that all processes are there before JAX takes over the coordinator's address.

JAX answers a missing peer by aborting the process from C++, which leaves no room for a useful message.
"""

import socket
import time
from contextlib import ExitStack, suppress

from ncf_jax.errors import ConfigError

_ALL_HERE = "all here"


def rendezvous(address: str, processes: int, rank: int, timeout: float) -> None:
    host, _, port = address.rpartition(":")
    place, deadline = (host.strip("[]"), int(port)), time.monotonic() + timeout
    try:
        verdict = (
            _answer(place, f"{rank} {processes}", deadline) if rank else _call(place, processes, deadline)
        )
    except OSError as error:
        verdict = f"Process {rank} cannot use that address ({error.strerror or error})"
    if verdict != _ALL_HERE:
        raise ConfigError(
            f"The {processes} processes could not meet at {address} within {timeout:g} s. {verdict}. Start each "
            "with the same --coordinator and --processes and its own --process-id, or raise --peer-timeout."
        )


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)


def _call(place: tuple[str, int], processes: int, deadline: float) -> str:
    missing, peers = {f"{rank} {processes}" for rank in range(1, processes)}, []
    family = socket.AF_INET6 if ":" in place[0] else socket.AF_INET
    with ExitStack() as connections:
        with socket.create_server(place, family=family, backlog=processes) as server:
            while missing and time.monotonic() < deadline:
                server.settimeout(_left(deadline))
                with suppress(TimeoutError, ConnectionError):
                    peers.append(connections.enter_context(server.accept()[0]))
                    peers[-1].settimeout(min(_left(deadline), 5))
                    missing.discard(peers[-1].recv(64).decode(errors="replace"))
        absent = ", ".join(sorted((each.split()[0] for each in missing), key=int))
        verdict = f"Missing: process {absent}" if missing else _ALL_HERE
        for peer in peers:
            with suppress(OSError):
                peer.sendall(verdict.encode())
    return verdict


def _answer(place: tuple[str, int], greeting: str, deadline: float) -> str:
    while time.monotonic() < deadline:
        # A host that is still starting may have no name or no route yet.
        with suppress(OSError), socket.create_connection(place, _left(deadline)) as peer:
            peer.sendall(greeting.encode())
            if verdict := peer.recv(4096).decode(errors="replace"):
                return verdict if verdict.isprintable() else "Another program answers there"
        time.sleep(0.2)
    return "Process 0 did not answer, or is still waiting for another"
