"""The script that makes the included rotation model. Fonts of this machine stand in for those that it fetches."""

import json
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from helpers import ROOT, python
from PIL import Image

from keras_buckets.rotation.scoring import Weights

SCRIPTS = ROOT / "scripts" / "rotation_model"


def test_pages_of_every_layout_are_rendered_and_trained_on(tmp_path):
    pytest.importorskip("wordfreq")
    font = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
    (tmp_path / "fonts" / "fonts-noto-core").mkdir(parents=True)
    shutil.copy(font, tmp_path / "fonts" / "fonts-noto-core" / "NotoMusic-Regular.ttf")
    languages = python("-c", "import words; print(*words.LANGUAGES)", cwd=SCRIPTS).stdout.split()
    kinds = {kind: [[str(font)]] for kind in ("office", "hand", "till")}
    (tmp_path / "fonts" / "catalogue.json").write_text(json.dumps(dict.fromkeys(languages, kinds)))

    python(SCRIPTS / "train.py", "--work", tmp_path, "--out", tmp_path / "weights.npz", "--pages", 40, "--epochs", 1)
    pages = [np.asarray(Image.open(path)) for path in (tmp_path / "pages").iterdir()]
    assert len({page.tobytes() for page in pages}) == 40 and all(page.std() > 1 for page in pages)
    made, shipped = Weights.read(tmp_path / "weights.npz"), Weights.read()
    assert [each.shape for each in made.arrays] == [each.shape for each in shipped.arrays] and made[1:] == shipped[1:]
    assert all(np.isfinite(each).all() for each in made.arrays)
