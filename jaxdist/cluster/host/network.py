"""Addresses and ports: where the coordinator listens, and how peers reach this host."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
from collections.abc import Sequence

import psutil

LOOPBACK = "127.0.0.1"
_BIND = "JAX_COORDINATOR_BIND_ADDRESS"
_NCCL = "NCCL_SOCKET_IFNAME"
_SYSTEM_NCCL_FILE = "/etc/nccl.conf"
_NCCL_OURS = "JAXDIST_NCCL_DEFAULT"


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
        return "localhost" in re.split(r"[.-]", host.lower())


def on_loopback(address: str) -> str:
    """Returns the same port on loopback, for a job whose ranks all share this host."""
    host, port = split_address(address)
    return address if is_loopback(host) else join_address(LOOPBACK, port)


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


def dialled_address(coordinator: str, interface: str | None = None) -> str:
    """Returns the address at which this host finds the coordinator.

    That is `coordinator`, unless it is a name of this host that leads nowhere useful from here:
    Debian maps a host's own name to loopback, and Kubernetes registers a pod's name late.
    """
    host, port = split_address(coordinator)
    try:
        misleads = is_loopback(resolve(host)) and not is_loopback(host)
    except OSError:
        misleads = host.split(".")[0] == socket.gethostname().split(".")[0]
    if not misleads:
        return coordinator
    ip = _bound_by_user() or _outward_address(coordinator, socket.AF_INET, interface)
    return join_address(LOOPBACK if ipaddress.ip_address(ip).is_unspecified else ip, port)


def listening_address(coordinator: str, interface: str | None = None) -> str:
    """Returns the one address on which rank 0 listens, after checking that the port is free.

    gRPC shares ports, so without the check a second job would join the first one's coordinator.
    """
    host, port = split_address(os.environ.get(_BIND) or dialled_address(coordinator, interface))
    ip = resolve(host)
    error = _bind_error(ip, port)
    if error and error.errno == errno.EADDRNOTAVAIL and not _bound_by_user():
        # A host behind NAT does not own the address that its peers dial.
        ip = _outward_address(coordinator, _family(ip), interface)
        error = _bind_error(ip, port)
    if error:
        raise OSError(
            f"The coordinator cannot listen on {join_address(ip, port)}: {error.strerror}. "
            "Choose another port, or end the job that holds this one."
        )
    return join_address(ip, port)


def _bound_by_user() -> str | None:
    return resolve(split_address(os.environ[_BIND])[0]) if os.environ.get(_BIND) else None


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _bind_error(ip: str, port: int) -> OSError | None:
    with socket.socket(_family(ip)) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((ip, port))
        except OSError as error:
            return error
    return None


def _interfaces() -> dict[str, str]:
    """Returns the name of the interface for each IP address at which this host can be reached."""
    running = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in running and entry.family in (socket.AF_INET, socket.AF_INET6)
    }


def address_on(interface: str) -> str:
    """Returns an IP address of this host on an interface: IPv4 if it has one."""
    found = [ip for ip, name in _interfaces().items() if name == interface and "%" not in ip]
    if not found:
        raise OSError(f"The interface {interface!r} is down, or has no address. Choose another.")
    return min(found, key=lambda ip: ":" in ip)


def _outward_address(coordinator: str, family: socket.AddressFamily, interface: str | None) -> str:
    """Returns this host's address on `interface`, or its only one, where peers must be coming."""
    found = {
        ip: name
        for ip, name in _interfaces().items()
        if _family(ip) == family and not is_loopback(ip) and "%" not in ip  # Link-local.
        if interface in (None, name)
    }
    if len(found) > 1:
        choices = ", ".join(f"{ip} on {name}" for ip, name in found.items())
        raise OSError(
            f"On this host, the coordinator {coordinator} does not say where to listen: "
            f"{choices}. Give it as one of these addresses, or set JAXDIST_INTERFACE. To listen on "
            f"all of them, set {_BIND}=0.0.0.0:{split_address(coordinator)[1]}."
        )
    return next(iter(found), LOOPBACK)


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
    known = [route for route in routes if route]
    if all(own == theirs or is_loopback(own) for own, theirs in known):  # All share this host.
        return "::1" if known and known[0][0] == "::1" else LOOPBACK
    own = routes[rank]
    if own and not is_loopback(own[0]):
        return own[0]
    # This is the coordinator's host, so the address by which other hosts came is the one.
    return min((route[1] for route in known), key=is_loopback)


def confine_nccl(*, address: str | None = None, interface: str | None = None) -> None:
    """Keeps NCCL's sockets to one interface, unless the user has chosen for it.

    Left alone it avoids loopback even on one host, and listens on all the others.
    """
    if not interface and _is_chosen_in_nccls_files():
        return
    name = interface or _interfaces().get(address or "")
    # A process that began alone, and its children, may yet join a job of several hosts.
    if name and os.environ.get(_NCCL) in (None, os.environ.get(_NCCL_OURS)):
        os.environ[_NCCL] = os.environ[_NCCL_OURS] = f"={name}"


def _is_chosen_in_nccls_files() -> bool:
    """NCCL takes from its files only what the environment leaves open."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (own, _SYSTEM_NCCL_FILE):
        with contextlib.suppress(OSError), open(path, errors="replace") as lines:
            if any(line.startswith(f"{_NCCL}=") for line in lines):
                return True
    return False


def bypass_proxy(coordinator: str) -> None:
    """gRPC would send even loopback traffic to a configured web proxy, and never connect."""
    if "no_grpc_proxy" not in os.environ and {"http_proxy", "https_proxy"} & set(os.environ):
        hosts = [os.environ.get("no_proxy"), split_address(coordinator)[0]]
        os.environ["no_grpc_proxy"] = ",".join(filter(None, hosts))  # noqa: SIM112
