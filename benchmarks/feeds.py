"""Time and memory to read feed files of 35 MB: `python -m benchmarks.feeds`."""

import io
import pathlib
import subprocess
import sys
import tempfile

import numpy as np

BYTES = 35_000_000
READ = """
import re, sys, time
from jaxdist import InputSpec
from jaxdist.inspection import read_feed

start = time.process_time()
array = read_feed(sys.argv[1], InputSpec([None, int(sys.argv[2])], sys.argv[3]))
seconds = time.process_time() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(f"{array.size:,} | {seconds:.1f} s | {peak / 1e6:.0f} MB")
"""


def text(values, form, separator=","):
    np.savetxt(stream := io.StringIO(), values, form, separator)
    return stream.getvalue()


def main():
    random = np.random.default_rng(0)
    floats = random.normal(size=(1000, 64))
    named = "\nname," + text(random.integers(256, size=(1, 784)), "%d").strip()
    cases = {
        "floats": (text(floats, "%.6f"), 64, "float32"),
        "pixels": (text(random.integers(256, size=(100, 784)), "%d"), 784, "float32"),
        "tokens": (text(random.integers(50_000, size=(100, 512)), "%d", " "), 512, "int32"),
        "a column of True": (text(floats, "%.6f").replace("\n", ",True\n"), 65, "float32"),
        "pixels after a name": (named, 784, "float32"),
        "one column": (text(floats.reshape(-1, 1), "%.6f"), 1, "float32"),
        "decimal commas": (text(floats, "%.6f", ";").replace(".", ","), 64, "float32"),
        "a comma after each row": (text(floats, "%.6f").replace("\n", ",\n"), 64, "float32"),
        "empty lines between rows": (text(floats, "%.6f").replace("\n", "\n\n"), 64, "float32"),
        "all in one line": (text(floats, "%.6f", " ").replace("\n", " "), 64, "float32"),
    }
    print("| file | numbers | CPU time | peak memory of the process |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "feed.csv")
        for name, (part, width, dtype) in cases.items():
            header = "".join(f",p{i}" for i in range(width)) * (part is named)
            path.write_text(header + part * round(BYTES / len(part)))
            command = [sys.executable, "-c", READ, path, str(width), dtype]
            print(f"| {name} | {subprocess.check_output(command, text=True).strip()} |", flush=True)


if __name__ == "__main__":
    main()
