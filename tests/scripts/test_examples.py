"""The examples run from end to end on rendered data, and their loss falls. Whole runs are in docs/performance.md."""

import re
import runpy
import sys

import pytest
from helpers import ROOT


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("train_pages.py --forms 5 --epochs 3", r"test accuracy \d"),
        ("train_ocr.py --count 40 --epochs 2", r"character error rate \d"),
        ("train_detection.py --count 15 --epochs 4", r"mean IoU 0\.\d"),
        ("train_super_resolution.py --count 3 --epochs 3", r"PSNR \d\d\.\d"),
    ],
)
def test_an_example_learns(command, result, monkeypatch, capsys):
    name, *flags = command.split()
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", [name, *flags])
    runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
    out = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss: (\S+)", out))
    assert last < first and re.search(result, out)
