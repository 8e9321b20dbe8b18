"""Writes docs/api.md from the docstrings. Run `python docs/make_api.py` after changing one.

Griffe reads the source without importing it, so the page is the same under any Python and JAX.
"""

import pathlib
import textwrap
from collections.abc import Iterator, Sequence

import griffe

PAGE = pathlib.Path(__file__).with_name("api.md")

# Each section has a package's `__all__`, and "training" also the other top-level names.
SECTIONS = {
    "training": "Training",
    "sync": "Strategies",
    "replicas": "Replicas",
    "cluster": "Clusters",
    "export": "Export",
    "program": "Programs",
    "inspection": "Inspection",
    "recipes": "Recipes",
    "fleet": "Paddle's spellings",
}

# Users get these from jaxdist and never call their constructors, which the page leaves out.
_RETURNED = {
    *("TrainState", "Exchange", "MirroredVariable", "LoadedModel", "StaticFunction", "Program"),
    *("Collective", "Op", "Variable", "Cost", "NonFinite", "Report", "RunResult", "Summary"),
    "Traffic",
}

_INTRODUCTION = """\
# API reference

`python docs/make_api.py` writes this page from the docstrings. Python's `help` also shows each
name's types, errors and examples."""

_KIND = griffe.DocstringSectionKind


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        " ".join(text.split()),
        width=100,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _item(text: str) -> str:
    """Returns a list item, and keeps a list inside it."""
    first, *nested = text.split("\n- ")
    inner = (textwrap.indent(_wrap(f"- {part}", "  "), "  ") for part in nested)
    return "\n".join([_wrap(f"- {first}", "  "), *inner])


def _paragraphs(item: griffe.Object) -> Iterator[str]:
    """Yields a docstring as Markdown, without its examples and errors."""
    for section in item.docstring.parse("google", warnings=False) if item.docstring else ():
        rows = section.value
        match section.kind:
            case _KIND.text:
                yield section.value
            case _KIND.parameters | _KIND.attributes:
                if section.kind is _KIND.attributes:
                    yield "**Attributes**"
                yield "\n".join(_item(f"`{row.name}`: {row.description}") for row in rows)
            case _KIND.returns | _KIND.yields:
                title = section.kind.value.capitalize()
                yield _wrap(f"**{title}** {' '.join(row.description for row in rows)}")
            case _KIND.admonition:
                yield _wrap(f"**{section.title}** {section.value.description}")


def _call(item: griffe.Object, name: str) -> str:
    """Returns `name` with its parameters and their defaults, or bare if it is not called."""
    function = item.all_members.get("__init__") if item.is_class else item
    if function is None or not function.is_function or item.name in _RETURNED:
        return name
    for parameter in function.parameters:
        parameter.annotation = None
    return function.signature(return_type=False, name=name)


def _members(cls: griffe.Class) -> Iterator[str]:
    """Yields a list item for each documented method and property."""
    for name, member in cls.all_members.items():
        # The hooks that strategies inherit stand under `Strategy`.
        if member.inherited and member.final_target.parent.name == "Strategy":
            continue
        if member.docstring and not name.startswith("_"):
            first, *rest = _paragraphs(member)
            details = [textwrap.indent(text, "  ") for text in rest]
            yield "\n\n".join([_item(f"**`{_call(member, name)}`** {first}"), *details])


def _entries(
    module: griffe.Module, prefix: str, top_level: set[str], names: Sequence[str] = ()
) -> Iterator[str]:
    """Yields the paragraphs for each name in a module's `__all__`, under its shortest path."""
    for name in sorted(names or module.exports, key=str.lower):
        item = module[name].final_target if module[name].is_alias else module[name]
        if item.is_module:
            yield from _entries(item, f"{prefix}.{name}", top_level)
            continue
        path = f"jaxdist.{name}" if item.canonical_path in top_level else f"{prefix}.{name}"
        yield f"### `{path}`"
        if (call := _call(item, name)) != name:
            yield f"```py\n{_wrap(call, '    ')}\n```"
        yield from _paragraphs(item)
        if item.is_class and (members := list(_members(item))):
            yield "**Methods and properties**"
            yield "\n".join(members)


def render() -> str:
    """Returns the page."""
    package = griffe.load("jaxdist", search_paths=[PAGE.parents[1]], allow_inspection=False)
    homes = {
        name: member.target_path.split(".")[1]
        for name, member in package.members.items()
        if member.is_alias and member.target_path.startswith("jaxdist.") and name[0] != "_"
    }
    top_level = {package[name].canonical_path for name in homes}
    others = [name for name, home in homes.items() if home not in SECTIONS]
    anchors = {
        title: title.lower().replace("'", "").replace(" ", "-") for title in SECTIONS.values()
    }
    blocks = [_INTRODUCTION, "\n".join(f"- [{title}](#{to})" for title, to in anchors.items())]
    for name, title in SECTIONS.items():
        blocks += [f"## {title}", *_paragraphs(package[name])]
        blocks += _entries(package[name], f"jaxdist.{name}", top_level)
        if name == "training":
            blocks += _entries(package, "jaxdist", top_level, others)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
