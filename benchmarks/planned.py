"""Compiles steps for H100s, beside hand-written `jit`. It needs `jaxdist[plan]`, and no GPU.

Memory and bytes are the compiler's. Times are estimates: nothing runs.

    python -m benchmarks.planned [--models=gpt,resnet,lora] [--hosts=1,2] [--dtype=float32]
    python -m benchmarks.planned --models=7b,24b --hosts=1,8
"""

import functools
import resource

import jax
from absl import app, flags

import jaxdist
from benchmarks import planned_models
from jaxdist import targets

_LARGE = {"rows": 2, "context": 4096, "scanned": True, "attention": "cudnn"}
MODELS = {
    "gpt": planned_models.gpt,
    "resnet": planned_models.resnet,
    "lora": functools.partial(planned_models.gpt, rank=16),
    "7b": functools.partial(planned_models.gpt, depth=34, width=4096, **_LARGE),
    "24b": functools.partial(planned_models.gpt, depth=52, width=6144, **_LARGE),
}
# Each contender's options, and the hand-written step that its memory and time are set beside.
CONTENDERS = {
    "jit": None,
    "default": ({}, "jit"),
    "shard_optimizer": ({"shard_optimizer": True}, "jit"),
    "sharded_jit": None,
    "shard_weights": ({"shard_weights": True}, "sharded_jit"),
}

_MODELS = flags.DEFINE_list("models", ["gpt", "resnet", "lora"], f"Among {list(MODELS)}.")
_HOSTS = flags.DEFINE_list("hosts", ["1", "2"], "Numbers of hosts, of 8 cards each.")
_CONTENDERS = flags.DEFINE_list("contenders", list(CONTENDERS), "What to compile.")
_DTYPE = flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float32"], "To compute in.")


def figures(compiled, devices):
    """Returns the bytes that a card holds, those that it sends, and the estimated seconds."""
    sizes = compiled.memory_analysis()
    schedule = targets.Schedule.read(compiled.as_text(), len(devices))
    memory = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    return memory, schedule.sent, targets.estimate(schedule, targets.Machine.of(devices)).step


def explained(model, devices, dtype="bfloat16", **options):
    options |= {"replicas": devices, "trainable": model.trains, "compute_dtype": dtype}
    trainer = jaxdist.DataParallel(model.loss_fn, planned_models.OPTIMIZER, **options)
    return trainer.explain(model.weights, model.batch(len(devices)))


def compare(model, devices):
    print(f"{'':16}{'GB a card':>17}{'MB sent':>17}{'estimated ms':>17}{'traffic/HLO':>13}")
    found = {}
    for name in _CONTENDERS.value:
        check = ""
        if CONTENDERS[name] is None:
            compiled = planned_models.by_hand(model, devices, _DTYPE.value, name == "sharded_jit")
            found[name], peers = figures(compiled, devices), [None] * 3
        else:
            options, peer = CONTENDERS[name]
            report = explained(model, devices, _DTYPE.value, **options)
            found[name], peers = figures(report.compiled, devices), [peer, "jit", peer]
            check = f"{report.traffic.bytes_per_step / found[name][1]:.3f}"
        cells = []
        for i, (value, unit) in enumerate(zip(found[name], (1e9, 1e6, 1e-3), strict=True)):
            ratio = f"{value / found[peers[i]][i]:.3f}x" if peers[i] in found else ""
            cells.append(f"{value / unit:10,.2f} {ratio:6}")
        print(f"{name:16}{''.join(cells)}{check:>13}", flush=True)
        jax.clear_caches()


def choose(model, devices):
    arguments = model.loss_fn, planned_models.OPTIMIZER, model.weights, model.batch(len(devices))
    print(jaxdist.choose_layout(*arguments, replicas=devices, compute_dtype=_DTYPE.value))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"This process has needed {peak / 1e9:.1f} GB so far.")


def main(_):
    for name in _MODELS.value:
        for hosts in map(int, _HOSTS.value):
            model, devices = MODELS[name](), jaxdist.target_devices("h100", hosts=hosts)
            print(f"\n{name}: {model.size / 1e6:,.0f} million weights on {hosts}x8 H100s")
            (choose if name in ("7b", "24b") else compare)(model, devices)


if __name__ == "__main__":
    app.run(main)
