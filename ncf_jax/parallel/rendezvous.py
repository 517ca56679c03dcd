"""Makes sure that all processes are there before JAX takes over the coordinator's address.

JAX answers a missing peer by aborting the process from C++, which leaves no room for a useful message.
"""

import ipaddress
import json
import os
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from ncf_jax.errors import ConfigError

BIND_ADDRESS = "JAX_COORDINATOR_BIND_ADDRESS"
_LONGEST_MESSAGE = 1 << 20


@dataclass(frozen=True)
class Group:
    """The processes that have met, as one of them sees it."""

    labels: list[str]  # what each process said of itself, by rank
    bind_address: str | None = None  # where process 0 is to run JAX's coordinator


def rendezvous(address: str, processes: int, rank: int, timeout: float, label: str = "") -> Group:
    """Waits until all processes have connected to process 0, and gives each the labels of all."""
    deadline = time.monotonic() + timeout
    try:
        if rank:
            return _connect(address, {"rank": rank, "processes": processes, "label": label}, deadline)
        return _accept(address, processes, label, deadline)
    except TimeoutError as error:
        raise ConfigError(
            f"The {processes} processes could not meet at {address} within {timeout:g} s. {error}. Start each "
            "with the same --coordinator and --processes and its own --process-id, or raise --peer-timeout."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"Process 0 cannot listen at {os.getenv(BIND_ADDRESS) or address} ({error.strerror or error}). "
            f"Give --coordinator a free port of its host, or set {BIND_ADDRESS} where it has to listen on "
            "another address than the others connect to."
        ) from error


def _accept(address: str, processes: int, label: str, deadline: float) -> Group:
    bind_address = os.getenv(BIND_ADDRESS) or address
    host, port = _host_and_port(bind_address)
    # Debian and Ubuntu map a host's own name to 127.0.1.1, where no other host could reach it.
    widened = not os.getenv(BIND_ADDRESS) and _is_own_name_for_loopback(host)
    server = socket.create_server(
        ("0.0.0.0" if widened else host, port),
        family=socket.AF_INET6 if ":" in host else socket.AF_INET,
        backlog=processes,
        dualstack_ipv6=host == "::",
    )
    labels, peers = {0: label}, []
    with ExitStack() as cleanup:
        with server:
            while len(labels) < processes and time.monotonic() < deadline:
                server.settimeout(_left(deadline))
                # Whatever else connects, such as a health check, is ignored.
                with suppress(TimeoutError, ConnectionError, ValueError), ExitStack() as attempt:
                    peer = attempt.enter_context(server.accept()[0])
                    peer.settimeout(min(_left(deadline), 5))
                    match _receive(peer):
                        case {"rank": int(rank), "processes": count, "label": str(text)}:
                            if count == processes and 0 < rank < processes and rank not in labels:
                                labels[rank] = text
                                peers.append(peer)
                                cleanup.push(attempt.pop_all())
        everyone = [labels.get(rank) for rank in range(processes)]
        for peer in peers:
            with suppress(OSError):
                _send(peer, {"labels": everyone})
        if widened and not all(_is_loopback(peer.getsockname()[0]) for peer in peers):
            bind_address = f"0.0.0.0:{port}"
    return Group(_require_all(everyone), bind_address)


def _connect(address: str, greeting: dict[str, Any], deadline: float) -> Group:
    while time.monotonic() < deadline:
        try:
            with socket.create_connection(_host_and_port(address), _left(deadline)) as peer:
                _send(peer, greeting)
                answer = _receive(peer)
        except (OSError, ValueError):  # a host that is still starting may have no name or no route yet
            answer = None
        match answer:
            case {"labels": list(labels)}:
                return Group(_require_all(labels))
        time.sleep(0.2)
    raise TimeoutError("Process 0 did not answer, or is still waiting for another")


def _require_all(labels: list[Any]) -> list[str]:
    if missing := [str(rank) for rank, label in enumerate(labels) if label is None]:
        raise TimeoutError(f"Missing: process {', '.join(missing)}")
    return labels


def _send(peer: socket.socket, message: dict[str, Any]) -> None:
    peer.sendall(json.dumps(message).encode() + b"\n")


def _receive(peer: socket.socket) -> Any:
    with peer.makefile("rb") as stream:
        return json.loads(stream.readline(_LONGEST_MESSAGE))


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise OSError("it is not HOST:PORT")
    return host.strip("[]"), int(port)


def _is_own_name_for_loopback(host: str) -> bool:
    """Whether this is the host's own name, with or without a domain, and resolves to loopback here."""
    name, own = (full.lower().partition(".")[0] for full in (host, socket.gethostname()))
    return name == own != "localhost" and _is_loopback(socket.gethostbyname(host))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)
