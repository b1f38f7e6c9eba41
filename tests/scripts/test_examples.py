"""The examples run from end to end on rendered data, and learn. Whole runs are in docs/performance.md."""

import re
import runpy
import sys

import pytest
from helpers import ROOT


@pytest.mark.parametrize(
    ("command", "result", "beats_a_constant_guess"),
    [
        ("train_pages.py --forms 30 --epochs 6", r"test accuracy (\S+)%", lambda found: found > 40),
        (
            "train_ocr.py --count 500 --epochs 6",
            r"error rate (\S+)%.* scores (\S+)%",
            lambda ours, blind: ours < 0.9 * blind,
        ),
        (
            "train_detection.py --count 40 --epochs 15",
            r"IoU (\S+);.* scores (\S+)",
            lambda ours, blind: ours > 1.2 * blind,
        ),
        (
            "train_instances.py --count 40 --epochs 8",
            r"IoU (\S+);.* scores (\S+)",
            lambda ours, blind: ours > 1.2 * blind,
        ),
        (
            "train_depth.py --count 30 --epochs 8",
            r"error (\d+) mm;.* scores (\d+)",
            lambda ours, blind: ours < 0.8 * blind,
        ),
        (
            "train_super_resolution.py --count 3 --epochs 6",
            r"PSNR (\S+) dB.*bilinear (\S+) dB.*shade (\S+) dB",
            lambda ours, *others: ours > max(others),
        ),
    ],
    ids=["pages", "text", "boxes", "instances", "depth", "pairs"],
)
def test_an_example_learns(command, result, beats_a_constant_guess, monkeypatch, capsys):
    name, *flags = command.split()
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", [name, *flags])
    runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
    out = capsys.readouterr().out
    assert beats_a_constant_guess(*map(float, re.search(result, out).groups())), out
