"""The examples in the README and the docs, and the notebooks, run as written."""

import importlib.util
import json
import re
import shlex
import shutil

import huggingface_hub
import keras
import nbclient
import nbformat
import pandas as pd
import pytest
import tensorflow as tf
from containers import samples, write_tar
from helpers import ROOT, noisy
from PIL import Image

import keras_buckets as kb
from keras_buckets.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_START = ROOT / "docs" / "quick-start.md"
BLOCK = re.compile(r"(<!-- not run -->\n)?(?:<!-- needs (\w+) -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


def examples(page):
    for marked, needed, language, code in BLOCK.findall(page.read_text()):
        skipped = marked or (needed and importlib.util.find_spec(needed) is None)
        if not skipped and language == "python":
            yield compile(code, page.name, "exec")
        elif not skipped:
            yield from (
                shlex.split(line, comments=True)[1:] for line in code.splitlines() if line.startswith("keras-buckets")
            )


def run(examples, namespace):
    for example in examples:
        if isinstance(example, list):
            assert main(example) == 0, example
        else:
            exec(example, namespace)


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The files that the docs assume, and the quick start's `model`, which here fails on pixels that are scaled."""
    monkeypatch.chdir(tmp_path)
    table = noisy("scans", [(40, 32), (32, 40), (44, 32)] * 4)
    names = [name.rpartition("/")[2] for name in table["filename"]]
    pd.DataFrame({"filename": names, "label": ["form", "letter"] * 6}).to_csv("labels.csv", index=False)
    shutil.copytree("scans", "new_scans")
    for kind in ("cats", "dogs"):
        noisy(f"photos/{kind}", [(170, 200), (190, 165)] * 4, ".jpg")
    noisy("lines", [(20, 90), (40, 300)] * 2).assign(text=["007", "a line"] * 2)[["filename", "text"]].to_csv(
        "lines/labels.csv", index=False
    )
    noisy("objects", [(60, 80)])
    coco = {
        "images": [{"id": 1, "file_name": "000.png"}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[20, 20, 50, 20, 50, 40, 20, 40]]}],
    }
    (tmp_path / "instances.json").write_text(json.dumps(coco))
    noisy("sharp", (2 * table[["height", "width"]]).to_numpy())
    (tmp_path / "shards").mkdir()
    write_tar("shards/000.tar", samples([(tmp_path / "scans" / name).read_bytes() for name in names[:2]]))
    (tmp_path / "masks").mkdir()
    for name, row in zip(names, table.itertuples(), strict=True):
        Image.new("L", (row.width, row.height)).save(f"masks/{name}")
    scale = keras.layers.Rescaling.call

    def checked(layer, inputs):
        tf.debugging.assert_greater(tf.cast(tf.reduce_max(inputs), "float32"), 8.0, "The pixels are scaled twice.")
        return scale(layer, inputs)

    monkeypatch.setattr(keras.layers.Rescaling, "call", checked)
    run([next(each for each in examples(QUICK_START) if "model" in getattr(each, "co_names", ()))], found := {})
    return {"model": found["model"], "__name__": "example"}


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples(page, namespace):
    if "from_pretrained" in page.read_text():
        try:
            huggingface_hub.hf_hub_download("google/vit-base-patch16-224", "config.json")
        except OSError:
            pytest.skip("The pretrained models cannot be downloaded")
    if "quick-start.md#save-the-model" in page.read_text():
        run(examples(QUICK_START), dict(namespace))
    run(examples(page), namespace)


def test_an_example_that_scales_twice_fails(namespace):
    seq = kb.BucketSequence(kb.build_index("scans/", labels="labels.csv"), color_mode="grayscale", rescale=1 / 255)
    with pytest.raises(tf.errors.InvalidArgumentError, match="scaled twice"):
        namespace["model"].fit(seq, verbose=0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run_and_draw(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(path, as_version=4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("\nassert " in cell.source for cell in notebook.cells), "Each notebook checks its own result."
    pictures = sum("image/png" in output.get("data", {}) for output in outputs)
    assert pictures == sum(cell.source.count("kb.plot.") for cell in notebook.cells)
