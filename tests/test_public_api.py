"""What is released stays: the names and signatures in public_api.txt."""

import inspect
import pickle
import runpy
import sys

import pytest
from helpers import ROOT, python

import keras_buckets as kb
from keras_buckets.cli.arguments import make_parser
from keras_buckets.options import Options, options_that_are

FIXTURES = ROOT / "tests" / "fixtures" / "version_1"
REFERENCE = runpy.run_path(str(ROOT / "scripts" / "write_api_reference.py"))


def signature(function):
    found = inspect.signature(function)
    plain = [
        each.replace(
            annotation=each.empty, default=each.default.__name__ if inspect.isfunction(each.default) else each.default
        )
        for each in found.parameters.values()
    ]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def surface():
    for module in (kb, kb.datasets, kb.jax, kb.layers, kb.plot, kb.rotation):
        for name in module.__all__:
            thing, prefix = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                yield f"{prefix} < {thing.__base__.__name__}"
                continue
            yield prefix + signature(thing.__init__ if inspect.isclass(thing) else thing)
            ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("keras_buckets")]
            for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
                value = getattr(thing, member)
                yield f"{prefix}.{member}" + (signature(value) if callable(value) else "")
    for parser in REFERENCE["commands"](make_parser()):
        yield f"{parser.prog} " + " ".join("/".join(each.option_strings) or each.dest for each in parser._actions)


def test_the_public_surface_is_the_pinned_one():
    """Add to public_api.txt what is new. A line may change only in ways that keep every program working."""
    assert list(surface()) == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_the_reference_is_up_to_date():
    """Run scripts/write_api_reference.py. It also fails if a docstring leaves a parameter unexplained."""
    assert REFERENCE["reference"]() == (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def test_the_loader_takes_every_option_of_the_sequence_with_the_same_default():
    defaults = {name: each.default for name, each in inspect.signature(kb.BucketSequence).parameters.items()}
    del defaults["index"]
    assert Options.from_keywords(**defaults) == Options.from_keywords()
    assert set(options_that_are("public")) == set(defaults)


def test_indexing_packing_and_planning_load_no_framework(tmp_path):
    program = f"""
import sys, keras_buckets as kb
assert not {{"pandas", "numpy"}} & set(sys.modules)
from keras_buckets.cli import main
for command in ("index", "pack"):
    assert main([command, {str(FIXTURES / "pages")!r}, "-o", "out." + ("pkl" if command == "index" else "pack")]) == 0
assert main(["plan", "out.pkl"]) == main(["verify", "out.pkl"]) == 0
assert not {{"keras", "tensorflow", "jax", "torch", "albumentations"}} & set(sys.modules)
"""
    python("-c", program, cwd=tmp_path)


def test_a_missing_extra_is_named_with_its_install_command(tmp_path, monkeypatch):
    table = kb.read_index(FIXTURES / "index.csv")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError) as caught:
        kb.write_index(table, tmp_path / "out.parquet")
    assert str(caught.value) == (
        "This needs pyarrow, which comes with the extra 'parquet'. "
        'In the keras_buckets checkout, run: pip install ".[parquet]"'
    )


def test_errors_survive_pickling():
    for kind in (kb.InputError, kb.ImageChangedError, kb.PackError, kb.WorkerError):
        assert repr(pickle.loads(pickle.dumps(kind("row 1")))) == repr(kind("row 1"))
