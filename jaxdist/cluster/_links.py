"""Moves arrays between processes while the devices work, through JAX's transfer server.

A collective cannot do that. Devices run their programs in order, so steps would queue behind it,
and from a thread it would cross the script's own collectives in an order that differs by rank.
"""

import concurrent.futures
import functools
import queue
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from jaxdist._compat.host import private_cpu_device
from jaxdist.cluster import _join, health
from jaxdist.cluster._gather import gather

if TYPE_CHECKING:  # The launcher imports this package, and starts sooner without NumPy.
    import numpy as np

_T = TypeVar("_T")


class Trip(Generic[_T]):
    """Work on the links' thread. The watchdog follows it as it does an array."""

    def __init__(self) -> None:
        self.future = concurrent.futures.Future[_T]()

    def is_ready(self) -> bool:
        return self.future.done()

    def block_until_ready(self) -> _T:
        return self.future.result()


class Links:
    """A connection to each peer, and the one thread that uses them."""

    def __init__(self, has_peers: bool) -> None:
        self._peers: dict[int, Any] = {}
        self._swaps = 0
        if has_peers:
            self._connect()
        self._jobs: queue.SimpleQueue[tuple[Trip[Any], Callable[[], Any]]] = queue.SimpleQueue()
        # A script that ends waits for its trips in the watchdog's exit hook, which has a deadline.
        threading.Thread(target=self._work, name="jaxdist_links", daemon=True).start()

    def launch(self, what: str, fn: Callable[[], _T]) -> Trip[_T]:
        """Runs `fn` after the earlier ones, and ends the job if it never finishes.

        As for `launch_collective`, every process makes the same calls in the same order.
        """
        trip = Trip[_T]()

        def start() -> Trip[_T]:
            self._jobs.put((trip, fn))
            return trip

        return health.launch_collective(what, start) if self._peers else start()

    def swap(
        self, step: int, messages: Mapping[int, "np.ndarray"], shapes: Mapping[int, tuple[int, ...]]
    ) -> dict[int, "np.ndarray"]:
        """Gives each of some ranks its bytes, and returns theirs, which have these shapes.

        Only a function given to `launch` may call it. All ranks must name the same step.
        """
        import jax
        import numpy as np

        if not messages:
            return {}
        self._swaps += 1
        first_id = self._swaps * jax.process_count()
        spec = functools.partial(jax.ShapeDtypeStruct, sharding=self._host)
        pulled, received = {}, {}
        with jax.transfer_guard("allow"):
            for rank, data in messages.items():
                offer = jax.device_put((np.int32(step), data), self._host)
                self._server.await_pull(first_id + rank, offer)
                wanted = spec((), np.int32), spec(shapes[rank], np.uint8)
                pulled[rank] = self._peers[rank].pull(first_id + jax.process_index(), wanted)
            for rank, arrays in pulled.items():
                try:
                    their_step, received[rank] = map(np.asarray, arrays)
                except jax.errors.JaxRuntimeError as error:
                    raise RuntimeError(f"The link to rank {rank} broke: {error}") from None
                if their_step != step:
                    raise RuntimeError(
                        f"Rank {rank} sent its sync of step {their_step}, but this one that of "
                        f"step {step}. Every process must step the same states in the same order."
                    )
        return received

    def _connect(self) -> None:
        import jax
        from jax.experimental import transfer

        # Under JAX_PLATFORMS=cuda there is no CPU backend to ask.
        device, host = private_cpu_device(), _join.own_address()
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._host = jax.sharding.SingleDeviceSharding(device)
        self._server = transfer.start_transfer_server(device.client, address, [address])
        for rank, theirs in enumerate(gather("the links' addresses", self._server.address())):
            if rank != jax.process_index():
                self._peers[rank] = self._server.connect(theirs)

    def _work(self) -> None:
        failure = None
        while True:
            trip, fn = self._jobs.get()
            try:
                if failure:  # The ranks no longer count their swaps alike.
                    raise failure
                trip.future.set_result(fn())
            except Exception as error:
                trip.future.set_exception(error)
                failure = error if self._peers else None
            del trip, fn


@functools.cache
def links(has_peers: bool, /) -> Links:
    """Returns this process's links. With peers, all make their first call at the same point."""
    return Links(has_peers)
