"""What is released stays: names and signatures (public_api.txt), and stored data (fixtures/)."""

import hashlib
import inspect
import json
import pickle

import pytest
from helpers import ROOT, load, python

import keras_buckets as kb
from keras_buckets.cli.arguments import make_parser

FIXTURES = ROOT / "tests" / "fixtures" / "version_1"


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
    for module in (kb, kb.datasets, kb.jax, kb.layers, kb.plot):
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
    for command, parser in make_parser()._subparsers._group_actions[0].choices.items():
        yield f"keras-buckets {command} " + " ".join(
            "/".join(each.option_strings) or each.dest for each in parser._actions
        )


def test_the_public_surface_is_the_pinned_one():
    """Add to public_api.txt what is new. A line may change only in ways that keep every program working."""
    assert list(surface()) == (ROOT / "tests" / "public_api.txt").read_text().splitlines()


def test_the_reference_names_everything():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = [name for module in (kb, kb.datasets, kb.jax, kb.layers, kb.plot) for name in module.__all__]
    assert [name for name in [*names, *inspect.signature(kb.BucketSequence).parameters] if name not in reference] == []


@pytest.mark.parametrize("suffix", ["pkl", "parquet", "csv", "json", "jsonl"])
def test_data_of_format_version_1_opens(suffix):
    expected = json.loads((FIXTURES / "expected.json").read_text())
    table = kb.read_index(FIXTURES / f"index.{suffix}")
    assert table.drop(columns=["filename", "file_mtime"]).to_dict("list") == expected["columns"]
    for how in ({}, {"pack": FIXTURES / "pages.pack"}):
        images = load(table, color_mode="grayscale", **how)
        assert [hashlib.sha256(image.tobytes()).hexdigest() for image in images] == expected["pixels"]
    seq = kb.BucketSequence.from_config(FIXTURES / "model.buckets.json", table)
    assert (seq.class_names, [list(batch[0].shape) for batch in seq]) == ([0, 90, 180, 270], expected["batches"])


def test_indexing_packing_and_planning_load_no_framework(tmp_path):
    program = f"""
import sys, keras_buckets as kb
assert not {{"pandas", "numpy"}} & set(sys.modules)
from keras_buckets.cli import main
for command in ("index", "pack"):
    assert main([command, {str(FIXTURES / "pages")!r}, "-o", "out." + ("pkl" if command == "index" else "pack")]) == 0
assert main(["plan", "out.pkl"]) == main(["verify", "out.pkl"]) == 0
assert not {{"keras", "tensorflow", "jax", "torch", "albumentations"}} & set(sys.modules)
sys.modules["pyarrow"] = None
kb.write_index(kb.read_index("out.pkl"), "out.parquet")
"""
    assert 'pip install ".[parquet]"' in python("-c", program, cwd=tmp_path, check=False).stderr.splitlines()[-1]


def test_errors_survive_pickling():
    for kind in (kb.InputError, kb.ImageChangedError, kb.PackError, kb.WorkerError):
        assert repr(pickle.loads(pickle.dumps(kind("row 1")))) == repr(kind("row 1"))
