"""Trains a model on all devices, and exports it.

usage: jaxdist train --workdir=DIR [--recipe=classifier|language_model] [--data=FILE] [flags]

The workdir gets checkpoints/, metrics.jsonl, TensorBoard events, summary.json, the trained
model/ and train_program.mlirbc. The same command continues a run that was stopped; --steps and
--replicas may change. --flagfile=FILE reads flags from a file.

Examples:
  jaxdist train --workdir=run
  jaxdist train --workdir=iris --data=iris.csv --label=species
  jaxdist train --workdir=poems --recipe=language_model --data=poems.txt --strategy=diloco
  jaxdist train --recipe=language_model --depth=24 --width=2048 --heads=16 --plan=h100:2x8
  jaxdist launch --nproc=2 -m jaxdist train --workdir=run
"""

import contextlib
import math
import os
import pathlib
import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags

import jaxdist
from jaxdist._compat.cluster import backend_started
from jaxdist.cli import _cache, _layout_flags, _strategy_flags, _workdir

if TYPE_CHECKING:
    from jaxdist.recipes import Recipe

_SHAPE = {
    "depth": (4, "number of blocks"),
    "width": (192, "width"),
    "heads": (4, "number of attention heads"),
    "context": (64, "bytes in a row"),
}


def define_flags(flags: absl_flags.FlagValues) -> None:
    def count(name: str, default: int | None, text: str) -> None:
        absl_flags.DEFINE_integer(name, default, text, lower_bound=1, flag_values=flags)

    absl_flags.DEFINE_string("workdir", None, "The folder for all that the run writes.", flags)
    absl_flags.DEFINE_enum(
        "recipe", "classifier", ["classifier", "language_model"], "What to train.", flags
    )
    absl_flags.DEFINE_string(
        "data",
        None,
        "For the classifier, a table such as a CSV file, or an .npz with x_train, y_train, x_test "
        "and y_test, or with x and y; by default the UCI handwritten digits. For the language "
        "model, a text file; by default the source of Python's standard library.",
        flags,
    )
    absl_flags.DEFINE_string("label", None, "The table's column of labels.", flags)
    absl_flags.DEFINE_multi_string("ignore", [], "A column of the table to leave out", flags)
    text = "A column of numbers to take as it is, even if it looks like an identifier or a time"
    absl_flags.DEFINE_multi_string("keep", [], text, flag_values=flags)
    count("steps", 1000, "The step to stop at.")
    count("batch_size", None, "Rows a step, over all replicas: 128, or 16 for the language model.")
    absl_flags.DEFINE_float(
        "learning_rate",
        None,
        "The peak learning rate: 0.003, or 0.002 for the language model.",
        flag_values=flags,
    )
    absl_flags.DEFINE_integer(
        "seed", 0, "Decides weights, dropout and data order.", 0, 2**31 - 1, flag_values=flags
    )
    count(
        "replicas",
        None,
        "Replicas over all processes. By default all accelerators; on CPU one a core and at least "
        "two, or in a job of several processes one each.",
    )
    absl_flags.DEFINE_bool(
        "auto_detect", False, "Let JAX find the other hosts of a TPU pod or Kubernetes job.", flags
    )
    _layout_flags.define(flags)
    absl_flags.DEFINE_enum(
        "compute_dtype",
        None,
        ["float32", "bfloat16", "float16"],
        "By default bfloat16 for the language model on an accelerator that has it, else float32.",
        flags,
    )
    for name, (default, text) in _SHAPE.items():
        count(name, default, f"The language model's {text}.")
    _strategy_flags.define(flags)
    count("checkpoint_every", 250, "Steps between checkpoints.")
    count("eval_every", 250, "Steps between evaluations on the test data.")
    count("log_every", 25, "Steps between the records of metrics.jsonl.")


def _check_usage(flags: absl_flags.FlagValues, args: Sequence[str]) -> None:
    if args:
        raise absl_flags.Error(f"It takes flags only, such as --data=FILE, but got {args[0]!r}.")
    if not flags.workdir and flags.plan is None:
        raise absl_flags.Error("Say where to write, as in --workdir=run.")
    if "://" in (flags.workdir or ""):
        raise absl_flags.Error(f"--workdir is {flags.workdir}. It must be a local folder.")
    if (flags.label is not None or flags.ignore or flags.keep) and (
        flags.recipe != "classifier" or not flags.data
    ):
        raise absl_flags.Error("--keep, --label and --ignore are for the classifier, with --data.")
    if flags.recipe == "classifier" and (given := [n for n in _SHAPE if flags[n].present]):
        raise absl_flags.Error(f"--{given[0]} is for --recipe=language_model.")
    if flags.learning_rate is not None and not 0 < flags.learning_rate < math.inf:
        raise absl_flags.Error(f"--learning_rate is {flags.learning_rate}. It must be positive.")


def _join(count: int | None, auto_detect: bool) -> "jaxdist.Replicas":
    """Joins the cluster, if any, with enough CPU devices in case there is no accelerator."""
    spec = jaxdist.ClusterSpec.from_environment()
    processes = spec.size if spec else 1
    if processes == 1 and not auto_detect:
        _cache.use_compilation_cache()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    default = max(2, cores or 1) if processes == 1 else 1
    devices: int | None = math.ceil(count / processes) if count else default
    if not count and backend_started():  # As when a notebook calls the command.
        devices = None
    jaxdist.initialize(cpu_devices=devices, auto_detect=auto_detect)
    return jaxdist.Replicas(count)


def _shape(flags: absl_flags.FlagValues) -> dict[str, int]:
    return {name: getattr(flags, name) for name in _SHAPE if flags.recipe == "language_model"}


def _recipe(flags: absl_flags.FlagValues, keep: Sequence[str] = (), device: Any = None) -> "Recipe":
    from jaxdist import recipes

    names = ("batch_size", "learning_rate", "seed")
    options = {name: v for name in names if (v := getattr(flags, name)) is not None}
    data = flags.data and os.path.expanduser(flags.data)  # No shell expands --data=~/file.
    if data is not None and (not os.path.exists(data) or os.path.isdir(data)):
        raise ValueError(f"There is no file {data!r}. Check --data.")
    if flags.recipe == "classifier":
        options |= {"label": flags.label, "ignore": flags.ignore, "keep": [*flags.keep, *keep]}
        return recipes.classifier(data, **options)
    return recipes.language_model(data, **options, **_shape(flags), device=device)


def _recipe_of_run(flags: absl_flags.FlagValues, earlier: Mapping[str, Any] | None) -> "Recipe":
    """Returns the recipe. A run that began on identifiers or rounded timestamps keeps them."""
    recipe = _recipe(flags)
    if earlier and earlier.get("data") != recipe.data_digest:
        shifted = [column.name for column in recipe.encoding if column.offset]
        ids = [name for name, what in recipe.treatment if what.endswith("identifier")]
        for keep in filter(None, dict.fromkeys([(*shifted, *ids[i:]) for i in (0, 1, len(ids))])):
            if (other := _recipe(flags, keep)).data_digest == earlier.get("data"):
                return other
    return recipe


def _choose(
    recipe: "Recipe", earlier: Mapping[str, Any] | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the strategy's settings for --strategy=auto. A run that resumes keeps its own."""
    import jax

    from jaxdist import training

    if earlier:
        chosen = _strategy_flags.among(earlier)
        report = (
            f"Keeping {_strategy_flags.build(chosen, recipe.schedule)}, which this run began with."
        )
    else:
        choice = training.weigh_strategies(
            recipe.loss_fn, recipe.optimizer, recipe.make_model, recipe.train_batch(0), **options
        )
        chosen, report = _strategy_flags.describe(choice.strategy), str(choice)
    if jax.process_index() == 0:
        print(report, end="\n\n", flush=True)
    return chosen


def _plan(flags: absl_flags.FlagValues, chosen: Mapping[str, Any]) -> None:
    devices = _layout_flags.target_devices(flags)
    recipe = _recipe(flags, device=devices[0])
    print(
        f"Compiling the {flags.recipe} recipe for {len(devices)} x {devices[0].device_kind}, "
        f"{recipe.batch_size} rows a step. Nothing runs, so times are estimates.",
        flush=True,
    )
    print(_layout_flags.choose(flags, recipe, _options(flags, recipe, devices, chosen)))


def _options(
    flags: absl_flags.FlagValues, recipe: "Recipe", replicas: Any, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the trainer's options but for the layout, with the strategy if that is settled."""
    options = {"replicas": replicas, "compute_dtype": flags.compute_dtype or recipe.compute_dtype}
    if chosen["strategy"] != _strategy_flags.AUTO:
        options["strategy"] = _strategy_flags.build(chosen, recipe.schedule)
    return options


def _layout(
    flags: absl_flags.FlagValues,
    recipe: "Recipe",
    earlier: Mapping[str, Any] | None,
    options: Mapping[str, Any],
) -> Mapping[str, Any]:
    """A run that resumes keeps its micro-batches, since they decide its random numbers."""
    import jax

    if flags.layout != "auto":
        return _layout_flags.given(flags)
    kept = {name: value for name, value in (earlier or {}).items() if name == "micro_batches"}
    choice = _layout_flags.choose(flags, recipe, {**options, **kept})
    if jax.process_index() == 0:
        print(choice, end="\n\n", flush=True)
    return choice


def _export(recipe: "Recipe", model: Any, path: pathlib.Path) -> None:
    from jaxdist import tables

    jaxdist.save(model, path, [recipe.input_spec], constraints=recipe.constraints)
    columns = {str(recipe.input_spec.name): recipe.encoding} if recipe.encoding else {}
    if columns or recipe.classes != tuple(range(len(recipe.classes))):
        tables.write_columns(path, columns, recipe.classes)


def _check_export(path: pathlib.Path, x: Any, expected: Any) -> tuple[Any, float]:
    """Returns the loaded model, and how far its logits are from the trained one's."""
    import numpy as np

    loaded = jaxdist.load(path)
    tolerance = 1e-2 if expected.dtype == np.float32 else 1e-1
    expected = expected.astype(np.float32)
    difference = float(np.abs(np.asarray(loaded(x)) - expected).max())
    # Two compilations may order sums differently, and accelerators multiply in reduced precision.
    if not difference <= tolerance * np.abs(expected).max():
        raise FloatingPointError(
            f"The logits of {path} differ from the trained model's by {difference:.3g}. Do not "
            "use it; the checkpoints hold the trained weights."
        )
    return loaded, difference


def _report(summary: Mapping[str, Any], workdir: pathlib.Path) -> str:
    test = summary["test"]
    unit = " nats a byte" if summary["settings"]["recipe"] == "language_model" else ""
    rows = {
        "Test loss": f"{test['loss']:.4f}{unit}",
        "Test accuracy": f"{test['accuracy']:.2%}",
        "Model": f"{workdir / _workdir.MODEL} (loaded again, and agrees with the trained model)",
        "Step program": workdir / _workdir.PROGRAM,
        "Logs": f"{workdir / _workdir.SUMMARY}, {_workdir.METRICS} and TensorBoard events",
    }
    if (classes := list(summary.get("classes", ()))) != list(range(len(classes))):
        rows["Classes"] = textwrap.shorten(str(classes), 80)
    lines = [f"\nReached step {summary['steps']:,} in {summary['seconds']:.1f} s."]
    lines += [f"  {name:<15}{text}" for name, text in rows.items()]
    if "sample" in summary:
        lines += ["\nSample:", textwrap.indent(summary["sample"], "  | ", lambda line: True)]
    return "\n".join(lines)


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    started = time.perf_counter()
    _check_usage(flags, args)
    chosen = _strategy_flags.settings(flags)
    if flags.plan is not None:
        _plan(flags, chosen)
        return 0
    workdir = pathlib.Path(os.path.expanduser(flags.workdir))
    replicas = _join(flags.replicas, flags.auto_detect)

    import jax

    from jaxdist import cluster, recipes

    leads = jax.process_index() == 0
    earlier = _workdir.earlier_settings(workdir) if leads else None
    earlier = cluster.gather("the settings of the run so far", earlier)[0]
    with cluster.busy("reading the data"):
        recipe = _recipe_of_run(flags, earlier)
    settings = {
        "recipe": flags.recipe,
        "data": recipe.data_digest,
        "batch_size": recipe.batch_size,
        "learning_rate": recipe.learning_rate,
        "seed": flags.seed,
        "micro_batches": flags.micro_batches,
        **_shape(flags),
        **chosen,
    }
    facts = {f"--{name}": str(v) for name, v in {**settings, "layout": flags.layout}.items()}
    cluster.require_same("the flags", facts)
    options = _options(flags, recipe, replicas, chosen)
    options |= _layout(flags, recipe, earlier, options)
    settings["micro_batches"] = options["micro_batches"]
    if "strategy" not in options:
        chosen = _choose(recipe, earlier, options)
        settings |= chosen
        options["strategy"] = _strategy_flags.build(chosen, recipe.schedule)
    trainer = jaxdist.DataParallel(recipe.loss_fn, recipe.optimizer, **options)
    state = trainer.init(recipe.make_model, seed=flags.seed)
    explanation = trainer.explain(state, recipe.train_batch(0))

    with _workdir.claim(workdir, settings) if leads else contextlib.nullcontext():
        cluster.barrier("the workdir is ready")
        checkpoints = jaxdist.Checkpoints(workdir / _workdir.CHECKPOINTS)
        if (reached := max(checkpoints.steps(), default=0)) > flags.steps:
            raise ValueError(
                f"The run in {workdir} is at step {reached}, beyond --steps={flags.steps}. Pass "
                f"at least {reached}, or choose another --workdir."
            )
        if leads:
            where = f"{replicas.size} {replicas.devices[0].platform.upper()} replica"
            where += "s" if replicas.size > 1 else ""
            where += f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
            print(
                f"Training the {flags.recipe} recipe on {where}, {recipe.batch_size} rows a step.\n"
                f"Data: {recipe.description}\n\n{explanation}\n",
                flush=True,
            )
        try:
            state = jaxdist.fit(
                trainer,
                state,
                recipe.train_batch,
                steps=flags.steps,
                eval_batches=recipe.test_batches,
                eval_every=flags.eval_every,
                checkpoints=checkpoints,
                checkpoint_every=flags.checkpoint_every,
                logdir=workdir,
                log_every=flags.log_every,
                tokens_per_row=recipe.tokens_per_row,
            )
        except FloatingPointError as error:
            step = vars(error)["state"].step
            if leads and not reached and step < flags.checkpoint_every:
                _workdir.forget_fault(workdir, step)
            finding = str(error).splitlines()[0]  # The rest is advice for a script.
            error.args = (f"{finding} Lower --learning_rate, or look for extreme data.",)
            raise
        test = {name: float(v) for name, v in trainer.evaluate(state, recipe.test_batches).items()}
        if not math.isfinite(test["loss"]):
            raise FloatingPointError(
                f"The test loss is {test['loss']} after step {state.step}. Lower --learning_rate, "
                "or look for extreme values in the test data."
            )
        rows = recipe.test_batches[0]
        logits = trainer.predict(state, [rows], lambda model, rows: model(rows["x"]))
        with cluster.busy("writing the step's program"):
            if leads:
                # The recipe's own loss may use kernels that JAX cannot store.
                loss_fn = recipes.Recipe.loss_fn
                plain = jaxdist.DataParallel(loss_fn, recipe.optimizer, **options)
                plain.program(state, recipe.train_batch(0)).save(workdir / _workdir.PROGRAM)
        # A large model has no room beside the state, nor beside the loaded one.
        cluster.release_stranded_memory(always=True)
        model = trainer.model(state, gather=True)
        del state
        cluster.release_stranded_memory(always=True)
        with cluster.busy("exporting the model"):
            if leads:
                _export(recipe, model, workdir / _workdir.MODEL)
        del model
        cluster.release_stranded_memory(always=True)
        if leads:
            with cluster.busy("checking the exported model"):
                loaded, difference = _check_export(workdir / _workdir.MODEL, rows["x"], logits)
                sample = {"sample": recipe.sample(loaded)} if recipe.sample else {}
            summary = {
                "test": test,
                "steps": flags.steps,
                "seconds": time.perf_counter() - started,
                "replicas": replicas.size,
                "processes": jax.process_count(),
                "bytes_per_step": explanation.traffic.bytes_per_step,
                "messages_per_step": explanation.traffic.messages_per_step,
                "export_difference": difference,
                "settings": settings,
                **({"classes": recipe.classes} if recipe.classes else {}),
                **({"columns": recipe.columns} if recipe.columns else {}),
                **sample,
            }
            _workdir.write_json(workdir / _workdir.SUMMARY, summary)
            print(_report(summary, workdir), flush=True)
    cluster.barrier("the model is exported")
    return 0
