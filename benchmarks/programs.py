"""Times listing programs of 10,000 and 100,000 operations, and drawing a 12-layer transformer.

python -m benchmarks.programs
"""

import pathlib
import tempfile
import time

from absl import app

import jaxdist
from examples.gpt2 import Gpt2
from jaxdist import inspection


def _chain(count):
    """Returns StableHLO text with `count` operations, a hundred to a module."""
    lines = [
        f'%v{i + 1} = stablehlo.add %v{i}, %v0 : tensor<4xf32> loc("jit(f)/block{i // 100}/add")'
        for i in range(count)
    ]
    head = "func.func @main(%v0: tensor<4xf32>) -> tensor<4xf32> {"
    return "\n".join([head, *lines, f"return %v{count} : tensor<4xf32>", "}"])


def _seconds(fn, *args):
    """Returns the least of three timings."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        fn(*args)
        times.append(time.perf_counter() - start)
    return min(times)


def _list(code, folder):
    program = jaxdist.load_program(code)
    start = time.perf_counter()
    str(inspection.summarize(program, cost=False))
    inspection.write_logs(program, folder)
    return time.perf_counter() - start


def main(_):
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        print("operations  open s  list s")
        for count in (10_000, 100_000):
            (folder / "chain.mlir").write_text(_chain(count))
            opening = _seconds(jaxdist.load_program, folder / "chain.mlir")
            listing = min(_list(folder / "chain.mlir", folder) for _ in range(3))
            print(f"{count:>10,}{opening:>8.2f}{listing:>8.2f}")

        model = Gpt2(vocab=256, context=64, width=32, heads=4, layers=12)
        jaxdist.save(model, folder / "model", [jaxdist.InputSpec([None, None], "int32")])
        print("\n12 layers, from the bundle to a PDF\ndepth  seconds")
        for depth in (None, 2, 3):
            seconds = _seconds(
                lambda depth: inspection.draw(folder / "model", folder / "m.pdf", depth=depth),
                depth,
            )
            print(f"{depth or 'auto':<5}{seconds:>9.2f}")


if __name__ == "__main__":
    app.run(main)
