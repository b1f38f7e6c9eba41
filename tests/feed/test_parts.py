"""`predict(out=)`, `predict_table(per=)` and the command's parts."""

import json
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MIXED, painted, python, script
from PIL import Image

import keras_buckets as kb
from keras_buckets.arrays import by_path
from keras_buckets.cli import main


def make(table, **options):
    return kb.BucketLoader(table, **{"batch_size": 2, "workers": 0, "color_mode": "grayscale", **options})


def shade(x):
    return x[:, 0, 0].astype(np.float32)


def described(result):
    return {path: (leaf.shape, leaf.tobytes()) for path, leaf in by_path(result).items()}


MODELS = {
    "array": shade,
    "nested": lambda x: {"pixels": x, "more": (shade(x), np.ones((len(x), 4, 4, 2)))},
    "detector": lambda x: [{"boxes": np.ones((int(each.max()) % 3, 4)), "text": str(each.max())} for each in x],
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("options", [{}, {"max_shapes": 2, "multiple_of": 4, "on_error": "skip", "remainder": "fill"}])
@pytest.mark.filterwarnings("ignore:Skipped")
def test_parts_hold_what_predict_gives(tmp_path, model, options):
    loader = make(painted(tmp_path), **options)
    if options:
        (tmp_path / "004.png").write_bytes(b"")
    parts = loader.predict(MODELS[model], out=tmp_path / "out")
    assert described(parts.read()) == described(loader.predict(MODELS[model])) and parts.complete
    assert sorted(np.concatenate([rows for rows, _ in parts]).tolist()) == list(range(len(MIXED)))


def test_a_killed_run_resumes_and_numpy_reads_the_parts(tmp_path):
    kb.write_index(painted(tmp_path, [(8, 8)] * 20), tmp_path / "index.pkl")
    program = """
        import os, keras_buckets as kb
        def dying(descriptor):
            if len(os.listdir("out")) == 6:
                os.kill(os.getpid(), 9)
        os.fsync = dying  # The fifth part is written, and does not have its name yet.
        loader = kb.BucketLoader("index.pkl", batch_size=2, color_mode="grayscale")
        loader.predict(lambda x: x[:, 0, 0].astype("float32"), out="out")
    """
    assert python(script(tmp_path, program), cwd=tmp_path, check=False).returncode == -9
    assert len(list((tmp_path / "out").glob("part-*.npz"))) == 4
    seen = []
    make(tmp_path / "index.pkl").predict(lambda x: seen.extend(x[:, 0, 0, 0]) or shade(x), out=tmp_path / "out")
    assert seen == [*range(4), *range(8, 20)]  # The first two batches tell the model.
    parts = [np.load(name) for name in (tmp_path / "out").glob("part-*.npz")]
    assert [part["rows"].tolist() for part in parts] == [part["predictions"][:, 0].tolist() for part in parts]
    assert len(parts) == 10


def test_ranks_divide_the_parts_and_any_number_can_finish_them(tmp_path):
    table, out = painted(tmp_path, [(8, 8)] * 24), "memory://bucket/ranks"
    first = make(table, rank=1, world_size=3).predict(shade, out=out)
    assert not first.complete
    with pytest.raises(kb.InputError, match=r"part-000000\.npz is not written yet"):
        first.read()
    results = [make(table, rank=rank, world_size=2).predict(shade, out=out) for rank in range(2)]
    assert first.read()[:, 0].tolist() == results[0].read()[:, 0].tolist() == list(range(24))


def test_parts_of_another_table_or_model_are_refused(tmp_path):
    table, out = painted(tmp_path), tmp_path / "out"
    loader = make(table, framework="torch", rescale=1)
    net = torch.nn.Sequential(torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten(), torch.nn.Linear(1, 2))
    loader.predict(net, out=out)
    for other in (
        make(table[::-1], framework="torch", rescale=1),
        make(table, framework="torch", rescale=1, max_side=8),
    ):
        with pytest.raises(kb.InputError, match="another table"):
            other.predict(net, out=out)
    net[2].bias.data += 1e-5
    with pytest.raises(kb.InputError, match="another model"):
        loader.predict(net, out=out)
    make(table).predict(shade, out=(out := tmp_path / "function"))
    with pytest.raises(kb.InputError, match="another model"):
        make(table).predict(lambda x: shade(x) * 1.01, out=out)
    (out / "part-000001.npz").write_bytes(b"PK\3\4 cut")
    with pytest.raises(kb.InputError, match=r"part-000001\.npz cannot be read"):
        make(table).predict(shade, out=out).read()
    (out / "about.npz").unlink()
    with pytest.raises(kb.InputError, match=r"no about\.npz"):
        make(table).predict(shade, out=out)


def test_memory_does_not_grow_with_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_buckets.feed.predict._MOST_BATCHES", 4)  # So a small table reaches the longest parts.

    def peak(rows):
        loader = make(painted(tmp_path, [(8, 8)]).iloc[[0] * rows], label_mode=None, batch_size=1)
        tracemalloc.start()
        loader.predict(lambda x: np.zeros((len(x), 8000), np.float32), out=tmp_path / str(rows))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(600) < 1.3 * peak(300) < 300 * 32_000 / 5


@pytest.fixture
def documents(tmp_path):
    """Two files of pages. The surest page of the first is outvoted by the mean of the probabilities."""
    for name, shades in (("a", [200, 90, 90, 90]), ("b", [130])):
        pages = [Image.new("L", (8, 8 + number), each) for number, each in enumerate(shades)]
        pages[0].save(tmp_path / f"{name}.tif", save_all=True, append_images=pages[1:])
    table = kb.build_index(tmp_path)
    return table.assign(label=["dark"] * 4 + ["light"], note=list("vwxyz"))


def logits(x):
    return np.column_stack([np.zeros(len(x)), (shade(x)[:, 0] - 100) / 5])


@pytest.mark.parametrize("out", [None, "parts"])
def test_a_document_gets_the_mean_of_its_pages_probabilities(documents, tmp_path, out):
    options = {"per": "filename", "out": out and tmp_path / out}
    result = make(documents).predict_table(logits, from_logits=True, top_k=2, **options)
    assert list(result.columns) == ["filename", "label", "predicted", "confidence", "predicted_2", "confidence_2"]
    assert result["predicted"].tolist() == result["label"].tolist() == ["dark", "light"]
    np.testing.assert_allclose(result["confidence"], [0.75 / (1 + np.exp(-2)), 1 / (1 + np.exp(-6))], atol=1e-6)


def test_other_kinds_of_label_for_a_document(documents):
    numbers = make(documents.assign(label=1.5), label_mode="raw").predict_table(shade, per="filename")
    assert numbers["predicted"].tolist() == [117.5, 130]
    several = make(documents, label_mode="multi").predict_table(
        lambda x: logits(x) - 1, per="filename", from_logits=True
    )
    assert several["predicted"].tolist() == [[], ["light"]]
    with pytest.raises(kb.InputError, match="Join the texts"):
        make(documents, label_mode="text").predict_table(lambda x: np.ones((len(x), 2), int), per="filename")
    with pytest.raises(kb.InputError, match="row 1 has no value in 'note'"):
        make(documents.assign(note=["a", None, "a", "a", "b"])).predict_table(logits, per="note")


@pytest.mark.backend
def test_the_command_resumes_divides_and_gives_documents(documents, tmp_path, monkeypatch):
    model = keras.Sequential([keras.Input((None, None, 1)), keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(2)])
    model.set_weights([np.array([[0, 0.2]]), np.array([0, -20])])
    (work := tmp_path / ".work").mkdir()
    monkeypatch.chdir(work)
    model.save("model.keras")
    (work / "model.buckets.json").write_text(json.dumps(make(documents).get_config()))
    command = ["predict", "model.keras", str(tmp_path), "-o", "out.csv", "--per", "filename"]
    for ranks, written in ((["--rank", "1", "--world-size", "2"], False), (["--rank", "0", "--world-size", "2"], True)):
        assert main([*command, *ranks]) == 0 and (work / "out.csv").exists() == written
    divided, times = pd.read_csv("out.csv"), {each: each.stat().st_mtime_ns for each in work.glob("*.parts/*")}
    assert list(divided.columns) == ["filename", "predicted", "confidence"] and len(times) == 5
    assert divided["predicted"].tolist() == ["dark", "light"]
    assert main([*command, "--batch-size", "1"]) == 2
    assert main(command) == 0 and pd.read_csv("out.csv").equals(divided) and not (work / "out.csv.parts").exists()
