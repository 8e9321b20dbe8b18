"""The side of `benchmarks.speed` that runs in a contender's processes."""

import resource
import time
from multiprocessing import connection


def serve(address, step, read):
    """Reports the first losses, then times as many steps as it is asked to, until told 0.

    Args:
        address: The driver's socket.
        step: Starts a step and returns its loss, perhaps before it is computed.
        read: Waits for a step to finish, and returns its loss over all replicas.
    """
    with connection.Client(address) as driver:
        driver.send([read(step()) for _ in range(3)])
        while steps := driver.recv():
            read(step())  # Lines the processes up and refills the caches.
            start = time.perf_counter()
            for _ in range(steps):
                loss = step()
            read(loss)
            driver.send((time.perf_counter() - start) / steps)
        driver.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
