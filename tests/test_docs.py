"""The examples in the README and the docs, and the notebooks, run as written."""

import json
import re
import shlex
import shutil

import keras
import nbclient
import nbformat
import pandas as pd
import pytest
from containers import samples, write_tar
from helpers import ROOT, noisy
from PIL import Image

from keras_buckets.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?```(python|sh)\n(.*?)```", re.DOTALL)


def examples(page):
    for skipped, language, code in BLOCK.findall(page.read_text()):
        if not skipped and language == "python":
            yield compile(code, page.name, "exec")
        elif not skipped:
            yield from (
                shlex.split(line, comments=True)[1:] for line in code.splitlines() if line.startswith("keras-buckets")
            )


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    """Each page gets the files that the docs assume, and a `model`."""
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
    model = keras.Sequential(
        [keras.Input((None, None, 1)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, "softmax")]
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    namespace = {"model": model, "__name__": "example"}
    for example in examples(page):
        if isinstance(example, list):
            assert main(example) == 0, example
        else:
            exec(example, namespace)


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
