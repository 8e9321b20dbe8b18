"""The side of `benchmarks.speed` that runs in a contender's processes."""

import functools
import resource
import timeit
from multiprocessing import connection


def serve(address, run):
    """Reports the first losses, then times as many steps as it is asked to, until told 0.

    Args:
        address: The driver's socket.
        run: Takes so many steps, and waits for them. After one step it returns the loss.
    """
    with connection.Client(address) as driver:
        driver.send([run(1) for _ in range(3)])
        while steps := driver.recv():
            run(1)  # Lines the processes up and refills the caches.
            # The difference leaves out what a call costs once, such as the last checks of `fit`.
            short, long = (
                timeit.timeit(functools.partial(run, n), number=1) for n in (1, 1 + steps)
            )
            driver.send((long - short) / steps)
        driver.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
