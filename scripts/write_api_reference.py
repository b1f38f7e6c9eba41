"""Write docs/api.md from the docstrings and from the command's help texts. A test checks that it is up to date."""

import argparse
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras_buckets as kb
from keras_buckets.cli.arguments import make_parser
from keras_buckets.plan.summary import Summary

MODULES = {"kb": kb, "kb.layers": kb.layers, "kb.plot": kb.plot, "kb.jax": kb.jax, "kb.datasets": kb.datasets}
MODULES |= {"kb.hf": kb.hf, "kb.rotation": kb.rotation}
INTRODUCTION = """<!-- scripts/write_api_reference.py writes this page from the docstrings. -->
# API reference

Only the names on this page are public. `kb` stands for `import keras_buckets as kb`. Parameters after the `*` of a
signature must be given by name, and shapes are (height, width).

Inside `fit` on TensorFlow, an error of this package arrives wrapped in one of TensorFlow's, with its message intact."""
ABOUT_THE_COMMAND = """## The command

Results go to standard output. Warnings, errors and progress go to standard error, and progress bars appear only on a
terminal. The exit status is 2 for bad input. It is 1 if `verify` finds faults, if `rotation fix` fails on a file, or
if a worker dies."""


def parsed(docstring: str) -> tuple[str, dict[str, dict[str, str]]]:
    """The text of a docstring without its examples, and the entries of its sections Args and Attributes."""
    text, *rest = re.split(r"\n(Args|Attributes):\n", inspect.cleandoc(docstring).partition("\n>>>")[0])
    entry = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)
    sections = {
        title: {name: " ".join(meaning.split()) for name, meaning in entry.findall(entries)}
        for title, entries in zip(rest[::2], rest[1::2], strict=True)
    }
    return text.strip(), sections


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def default_of(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return ""
    return f"`{getattr(parameter.default, '__name__', None) or repr(parameter.default)}`".replace("'", '"')


def signature(parameters: list[inspect.Parameter]) -> str:
    """The names alone. A long list of options is left to the table."""
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
    return re.sub(r"\*, .{60,}", "*, ...)", str(inspect.Signature(bare)))


def described(title: str, docstring: str | None, function: Any = None) -> Iterator[str]:
    """A heading, the text and the tables. A parameter must be explained under Args, or be named in the text."""
    if not docstring:
        raise SystemExit(f"{title} has no docstring.")
    text, sections = parsed(docstring)
    meanings = sections.get("Args", {})
    parameters = list(inspect.signature(function).parameters.values()) if function else []
    parameters = [each for each in parameters if each.name not in ("self", "kwargs")]
    unexplained = [each.name for each in parameters if each.name not in meanings and f"`{each.name}`" not in text]
    if other := re.search(r"Further options are as in `(\w+)`", text):
        unexplained = [name for name in unexplained if name not in inspect.signature(getattr(kb, other[1])).parameters]
    if wrong := [*unexplained, *(set(meanings) - {each.name for each in parameters})]:
        raise SystemExit(f"The docstring of {title} does not agree with its parameters on {wrong}.")
    level, name = title.split()
    yield f"{level} `{name}{signature(parameters) if function else ''}`"
    yield text
    if meanings:
        rows = [
            [f"`{each.name}`", default_of(each), meanings.get(each.name) or f"As in `{other[1]}`."]
            for each in parameters
        ]
        yield table(["parameter", "default", "meaning"], rows)
    if "Attributes" in sections:
        yield table(["attribute", "meaning"], [[f"`{name}`", each] for name, each in sections["Attributes"].items()])


def members(kind: type, seen: dict[tuple[type, str], str]) -> Iterator[str]:
    """The package's own members of a class. One that an earlier class has too is only named."""
    shared: dict[str, list[str]] = {}
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("keras_buckets")]
    documented = ((name, base) for base in ours for name, member in vars(base).items() if member.__doc__)
    owners = {name: base for name, base in documented if not name.startswith("_") or name == "__call__"}
    for name, base in sorted(owners.items()):
        if (first := seen.setdefault((base, name), kind.__name__)) != kind.__name__:
            shared.setdefault(first, []).append(f"`{name}`")
            continue
        member = getattr(base, name)
        yield from described(f"#### {kind.__name__}.{name}", member.__doc__, member if callable(member) else None)
    for first, names in shared.items():
        yield f"`{kind.__name__}` shares these members with `{first}`: {', '.join(names)}."


def commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """The parsers of the commands that have no further commands below them."""
    below = [each for action in parser._actions if isinstance(action.choices, dict) for each in action.choices.values()]
    yield from [found for each in below for found in commands(each)] or [parser]


def blocks() -> Iterator[str]:
    yield INTRODUCTION
    seen: dict[tuple[type, str], str] = {}
    for prefix, module in MODULES.items():
        yield f"## `{module.__name__}`"
        if module is not kb:
            yield inspect.cleandoc(module.__doc__)
        for name in sorted(module.__all__, key=lambda name: (name != "BucketSequence", name.lower())):
            thing, title = getattr(module, name), f"### {prefix}.{name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                yield from described(title, f"{thing.__doc__} It is a kind of `{thing.__base__.__name__}`.")
            elif module is kb.hf:  # Its parameters and methods are those of transformers.
                yield from described(title, thing.__doc__)
            else:
                yield from described(title, thing.__doc__, thing.__init__ if inspect.isclass(thing) else thing)
            if inspect.isclass(thing) and module not in (kb.layers, kb.hf):
                yield from members(thing, seen)
    yield from described("## Summary", Summary.__doc__)
    yield ABOUT_THE_COMMAND
    for parser in commands(make_parser()):
        arguments = [action for action in parser._actions if action.dest != "help"]
        rows = [[f"`{', '.join(each.option_strings) or each.metavar or each.dest}`", each.help] for each in arguments]
        yield from (f"### `{parser.prog}`", parser.description, table(["argument", "meaning"], rows))


def reference() -> str:
    return "\n\n".join(blocks()) + "\n"


if __name__ == "__main__":
    (Path(__file__).resolve().parent.parent / "docs" / "api.md").write_text(reference(), encoding="utf-8")
