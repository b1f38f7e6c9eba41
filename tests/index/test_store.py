import csv
import os
import pickle
import pickletools
import sys
from fractions import Fraction
from pathlib import Path

import pandas as pd
import pytest
from helpers import load, painted, python, script
from hypothesis import given
from hypothesis import strategies as st
from old_readers import unusual_columns
from PIL import Image

import keras_buckets as kb

SUFFIXES = [".pkl", ".parquet", ".csv", ".json", ".jsonl"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_index_comes_back_whole_after_a_move(tmp_path, suffix):
    (tmp_path / "old" / "images").mkdir(parents=True)
    awkward = ["007", "NA", "=1+1.png", "'=a.png", 'a,"b".png', "é.png", " lead.png", "a:b.png"]
    for name in awkward:
        Image.new("L", (6, 4)).save(tmp_path / "old" / name, "PNG")
    labels = ["None", "NA", "007", "=cmd()", "-x", "a;b", "two\nlines", "nan"]
    table = kb.add_rotations(
        kb.build_index(pd.DataFrame({"filename": awkward, "label": labels, "score": 1e-7}), directory=tmp_path / "old")
    )
    for index in ("index", "images/index"):
        kb.write_index(table, tmp_path / "old" / f"{index}{suffix}")
    (tmp_path / "old").rename(tmp_path / "new")
    expected = table.assign(filename=table["filename"].str.replace("/old/", "/new/"))
    for index in ("index", "images/index"):
        found = kb.read_index(tmp_path / "new" / f"{index}{suffix}")
        assert found.to_dict("list") == expected.to_dict("list") and len(load(found)) == 32
    assert kb.read_index(tmp_path / "new" / f"index{suffix}", directory="/data")["filename"][0] == "/data/007"


@given(text=st.text("=+-@'\t ,;\"a1", min_size=1, max_size=6))
def test_no_csv_cell_is_a_formula_and_names_come_back(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("csv")
    table = kb.assign_batches(pd.DataFrame({"filename": [f"{folder}/{text}.png"], "width": 1, "height": 1}))
    kb.write_index(table, folder / "index.csv")
    with open(folder / "index.csv", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@\t")) for row in csv.reader(file) for cell in row)
    assert kb.read_index(folder / "index.csv")["filename"].tolist() == table["filename"].tolist()


def test_a_pickle_holds_nothing_that_older_pandas_lacks(tmp_path):
    table = painted(tmp_path).assign(kind=pd.Categorical(["a"] * 11), text=pd.array(["b"] * 11, "string"))
    kb.write_index(table, tmp_path / "index.pkl")
    words = {str(argument) for _, argument, _ in pickletools.genops((tmp_path / "index.pkl").read_bytes())}
    assert not any(part in word for word in words for part in ("pyarrow", "String", "Categorical", "keras_buckets"))
    assert pd.read_pickle(tmp_path / "index.pkl")["filename"][0] == "000.png"


def test_a_users_pickle_with_ordinary_columns_opens(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2)[["filename", "label"]].astype({"filename": "string"})
    days = pd.to_datetime(["2020-01-01", None])
    table.assign(
        a=pd.Categorical(["x", "y"]),
        b=days,
        c=days.tz_localize("UTC"),
        d=pd.array([1, None]),
        e=[tmp_path, pd.Timestamp(0)],
        f="s",
    ).to_pickle(tmp_path / "own.pkl")
    assert kb.read_index(tmp_path / "own.pkl")["wxh"].tolist() == ["8x8"] * 2


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    painted(tmp_path, [(8, 8)]).assign(extra=[MakesFolder()]).to_pickle(tmp_path / "index.pkl")
    with pytest.raises(kb.InputError, match=r"index\.pkl.*mkdir.*trust_pickle"):
        kb.BucketSequence(tmp_path / "index.pkl")
    for module, name in (
        ("pandas", "read_pickle"),
        ("numpy", "load"),
        ("builtins", "eval"),
        ("pandas", "DataFrame.eval"),
    ):
        (tmp_path / "other.pkl").write_bytes(b"\x80\x04c" + f"{module}\n{name}\n.".encode())
        with pytest.raises(kb.InputError, match="Nothing was run"):
            kb.read_index(tmp_path / "other.pkl")
    (tmp_path / "other.pkl").write_bytes(pickle.dumps(pd.DataFrame.from_dict))  # A method is fetched with getattr.
    with pytest.raises(kb.InputError, match=r"getattr for from_dict.*Nothing was run"):
        kb.read_index(tmp_path / "other.pkl")
    assert not (tmp_path / "ran").exists()
    assert len(kb.read_index(tmp_path / "index.pkl", trust_pickle=True)) == 1 and (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".xlsx", ".xls"])
@pytest.mark.parametrize("content", [None, b"", b"\x80\x05junk", pickle.dumps([1])])
def test_a_broken_table_is_named(tmp_path, suffix, content, recwarn):
    if content is not None:
        (tmp_path / f"index{suffix}").write_bytes(content)
    with pytest.raises(kb.InputError, match=f"index{suffix}"):
        kb.read_index(tmp_path / f"index{suffix}")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_earlier_index(tmp_path, killed):
    kb.write_index(painted(tmp_path / "images"), tmp_path / "index.pkl")
    program = f"""
        import resource, signal, keras_buckets as kb
        table = kb.read_index("index.pkl").iloc[[0] * 5000]
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        kb.write_index(table, "index.pkl")
    """
    done = python(script(tmp_path, program), cwd=tmp_path, check=False)
    assert (
        done.returncode < 0 if killed else "index.pkl" in done.stderr.splitlines()[-1] and not list(tmp_path.glob(".*"))
    )
    assert len(kb.read_index(tmp_path / "index.pkl")) == 11


def test_a_pickle_opens_again_whatever_its_columns(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 4).assign(**unusual_columns())
    kb.write_index(table, tmp_path / "index.pkl")
    assert kb.read_index(tmp_path / "index.pkl").astype(str).equals(table.astype(str))
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(table.drop(columns="sparse")))
    assert len(kb.read_index(tmp_path / "plain.pkl")) == 4
    with pytest.warns(kb.BucketsWarning, match="objects of its own.*Fraction"):
        kb.write_index(table.assign(share=Fraction(1, 3)), tmp_path / "index.pkl")


def test_text_in_a_csv_stays_text(tmp_path):
    columns = {"code": ["90", "180"], "flag": ["true", "false"], "note": ["#N/A", "ends "], "text": ["", "=1"]}
    table = painted(tmp_path, [(8, 8)] * 2).assign(**columns, mask=[Path("=1+1.png"), Path("@a.png")])
    kb.write_index(table, tmp_path / "index.csv")
    assert pd.read_csv(tmp_path / "index.csv")["mask"].tolist() == ["'=1+1.png", "'@a.png"]
    found = kb.read_index(tmp_path / "index.csv")
    assert found[[*columns, "label", "mask"]].to_dict("list") == {
        **columns,
        "label": [0, 1],
        "mask": ["=1+1.png", "@a.png"],
    }
