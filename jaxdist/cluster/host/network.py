"""Addresses and ports: where the coordinator listens, and how peers reach this host."""

import errno
import ipaddress
import os
import re
import socket
from collections.abc import Sequence

LOOPBACK = "127.0.0.1"


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and port of `host:port` or `[IPv6]:port`."""
    found = re.fullmatch(r"(?:\[([^\]\s]+)\]|([^:/\s]+)):([0-9]+)", address)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError(
            f"The coordinator {address!r} is not HOST:PORT. Give the host of rank 0 and a free "
            "port from 1 to 65535, such as node0:29400 or [fd00::1]:29400."
        )
    return found[1] or found[2], int(found[3])


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether `host` is loopback as written, without a look-up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def resolve(host: str) -> str:
    """Returns an IP address of `host`, the same one on every rank: IPv4 if it has one."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise OSError(
            f"The coordinator's host {host!r} is unknown ({error.strerror}). Check the name, or "
            "give its IP address."
        ) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listening_address(coordinator: str) -> str:
    """Returns where rank 0 listens, after checking that the port is free.

    gRPC shares ports, so without the check a second job would join the first one's coordinator.
    """
    host, port = split_address(coordinator)
    ip = resolve(host)
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    # Debian maps a host's own name to loopback, and a host behind NAT does not own the address
    # that peers dial. Both must listen on every interface.
    everywhere = "::" if ":" in ip else "0.0.0.0"
    for candidate in (ip, everywhere) if is_loopback(host) == is_loopback(ip) else (everywhere,):
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((candidate, port))
            except OSError as error:
                if error.errno == errno.EADDRNOTAVAIL and candidate != everywhere:
                    continue
                raise OSError(
                    f"The coordinator cannot listen on {coordinator}: {error.strerror}. "
                    "Choose another port, or end the job that holds this one."
                ) from None
        break
    return join_address(candidate, port)


def route_to(coordinator: str) -> tuple[str, str] | None:
    """Returns this host's IP address and the coordinator's, or None if it is not listening."""
    host, port = split_address(coordinator)
    try:
        with socket.create_connection((resolve(host), port), timeout=2) as probe:
            # With no listener, a port in the ephemeral range can connect to itself.
            if probe.getsockname() != probe.getpeername():
                return probe.getsockname()[0], probe.getpeername()[0]
    except OSError:  # Also an unknown name: Kubernetes registers one once its pod runs.
        pass
    return None


def require_interface(name: str) -> None:
    known = [interface for _, interface in socket.if_nameindex()]
    if name not in known:
        raise ValueError(f"This host has no interface {name!r}. Choose one of: {', '.join(known)}.")


def reachable_address(rank: int, routes: Sequence[Sequence[str] | None]) -> str:
    """Returns the IP address at which peers find `rank`, given every rank's `route_to`."""
    own = routes[rank]
    if own and not is_loopback(own[0]):
        return own[0]
    # This is the coordinator's host, so the address by which other hosts came is the one.
    return min((route[1] for route in routes if route), key=is_loopback)


def bypass_proxy(coordinator: str) -> None:
    """gRPC would send even loopback traffic to a configured web proxy, and never connect."""
    if "no_grpc_proxy" not in os.environ and {"http_proxy", "https_proxy"} & set(os.environ):
        hosts = [os.environ.get("no_proxy"), split_address(coordinator)[0]]
        os.environ["no_grpc_proxy"] = ",".join(filter(None, hosts))  # noqa: SIM112
