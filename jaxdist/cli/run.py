"""Runs a bundle or a program on feed files, or else on seeded random feeds.

usage: jaxdist run PATH [--feed=[NAME=]FILE]... [--output=NAME]... [--json] [--out=FILE.npz]
                   [--function=NAME]

A feed file is .npy or a table as text, or one .npz with all inputs by name. A classifier from
`jaxdist train` also names each row's class. If an output is not finite, the first operation and
module that made it so are named, and the exit status is 1. A program is code: run one only if you
trust its source.

Examples:
  jaxdist run run/model --batch_size=4
  jaxdist run run/model --feed=x=rows.csv --json
  jaxdist run run/model --feed=inputs.npz --out=outputs.npz
"""

import dataclasses
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags as absl_flags

import jaxdist
from jaxdist.cli import _programs


def define_flags(flags: absl_flags.FlagValues) -> None:
    text = "NAME=FILE, or FILE alone to feed the inputs in order"
    absl_flags.DEFINE_multi_string("feed", [], text, flag_values=flags)
    text = "The first row of each table is a header; --noheader says it is data. By default a row "
    text += "of names is a header, and a row of years or of 0, 1, 2 and so on is refused."
    absl_flags.DEFINE_bool("header", None, text, flag_values=flags)
    absl_flags.DEFINE_string("out", None, "An .npz file for the outputs, by name.", flags)
    text = "The name or position of an output to print. By default, all"
    absl_flags.DEFINE_multi_string("output", [], text, flag_values=flags)
    text = "Print a JSON list with one nested list for each output. NaN and infinity are null."
    absl_flags.DEFINE_bool("json", False, text, flag_values=flags)
    absl_flags.DEFINE_integer("seed", 0, "For random feeds.", lower_bound=0, flag_values=flags)
    _programs.define_sizes(flags, "random feeds")
    _programs.define_function(flags)
    _programs.define_program(flags)


def parse_feeds(texts: Sequence[str]) -> dict[str, str] | list[str] | None:
    named = [text.split("=", 1) for text in texts if "=" in text and not os.path.exists(text)]
    if not named:
        return list(map(os.path.expanduser, texts)) or None  # No shell expands --feed=~/file.
    if len(dict(named)) < len(texts):
        raise absl_flags.Error("give each --feed a name of its own, or give none a name")
    return {name: os.path.expanduser(file) for name, file in named}


def _check_out(out: str, feeds: dict[str, str] | list[str] | None) -> None:
    if not out.lower().endswith(".npz") or "://" in out:
        raise absl_flags.Error(f"--out is {out!r}. It must be a local file that ends in .npz")
    files = feeds.values() if isinstance(feeds, dict) else feeds or []
    if os.path.realpath(os.path.expanduser(out)) in map(os.path.realpath, files):
        raise absl_flags.Error(f"--out would overwrite the feed {out}. Choose another name")


def _nested_list(array: Any) -> Any:
    import jax.numpy as jnp
    import numpy as np

    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        array = np.stack([array.real, array.imag], axis=-1)
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = np.ma.masked_invalid(array.astype(np.float64))  # `tolist` makes those None.
    return array.tolist()


def _classes(path: str, outputs: Mapping[str, Any]) -> list[str | int]:
    """Returns the label of each row's largest logit, if the bundle names its classes."""
    from jaxdist import tables

    classes, shapes = tables.read_classes(path), [array.shape[1:] for array in outputs.values()]
    if not classes or shapes != [(len(classes),)]:
        return []
    return [classes[i] for i in next(iter(outputs.values())).argmax(axis=1)]


def run(flags: absl_flags.FlagValues, args: Sequence[str]) -> int:
    import numpy as np

    from jaxdist.program import printable, type_text

    (path,) = _programs.positional(args, "PATH")
    feeds = parse_feeds(flags.feed)
    if flags.out is not None:
        _check_out(flags.out, feeds)
    result = jaxdist.inspection.run(
        path if flags.program or os.path.isdir(path) else _programs.load_with_devices(path),
        feeds,
        outputs=[int(text) if text.isdecimal() else text for text in flags.output] or None,
        program=flags.program,
        batch_size=flags.batch_size,
        sizes=_programs.sizes(flags),
        seed=flags.seed,
        function=flags.function,
        header=flags.header,
    )
    classes = [] if flags.program or result.non_finite else _classes(path, result.outputs)
    if flags.out:
        named = {"class": np.array(classes)} if classes else {}
        dataclasses.replace(result, outputs=result.outputs | named).save(flags.out)
    if flags.json:
        print(json.dumps([_nested_list(array) for array in result.outputs.values()]))
    else:
        for name, array in result.outputs.items():
            values = "" if flags.out else f"\n{array}"
            print(f"{printable(name)}: {type_text(array.dtype, array.shape)}{values}")
        if classes and not flags.out:
            print("class:", *(printable(str(label)) for label in classes), sep="\n")
    if result.non_finite is not None:
        print(f"jaxdist run: {result.non_finite}", file=sys.stderr)
    return 0 if result.non_finite is None else 1
