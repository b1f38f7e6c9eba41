"""Files whose samples are measurements: DICOM, TIFF with bands or floats, and 16 bits of which few are used."""

import numpy as np
import pydicom
import pytest
import tifffile
from helpers import load, loader, noise
from PIL import Image

import keras_buckets as kb


def dicom(path, values, model="MONOCHROME2", bits=None, syntax=None, preamble=None):
    image = pydicom.Dataset()
    image.PatientName, image.PatientID, image.SOPClassUID = "Doe^Jane", "4711-X", "1.2.840.10008.5.1.4.1.1.7"
    image.set_pixel_data(values, model, bits or values.itemsize * 8)
    if syntax == "rle":
        image.compress(pydicom.uid.RLELossless)
    elif syntax:
        image.file_meta.TransferSyntaxUID = syntax
    image.preamble = preamble
    image.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    "syntax", [None, "rle", pydicom.uid.DeflatedExplicitVRLittleEndian, pydicom.uid.ImplicitVRLittleEndian]
)
def test_the_frames_of_dicom_are_pages_with_their_stored_values(tmp_path, syntax):
    frames = noise(3, 6, 8, dtype=np.uint16).view(np.int16)
    table = kb.build_index([dicom(tmp_path / "IM0001", frames, syntax=syntax, preamble=b"II*\0".ljust(128, b"\0"))])
    assert table["page"].tolist() == [0, 1, 2] and "Doe" not in table.to_csv() and "4711-X" not in table.to_csv()
    kb.build_pack(table, tmp_path / "a.pack", workers=0)
    for options in ({}, {"workers": 2, "use_multiprocessing": True}, {"pack": tmp_path / "a.pack"}):
        found = np.array(load(table, **options))
        assert found.dtype == np.int16 and np.array_equal(found[..., 0], frames)
    served = kb.Preprocessor(kb.BucketLoader(table, label_mode=None).get_config())(tmp_path / "IM0001", page=2)
    assert np.array_equal(served[0, :, :, 0], frames[2])


@pytest.mark.parametrize(
    ("values", "bits", "shown"),
    [(np.uint16([[0, 4095, 5]]), 12, [4095, 0, 4090]), (np.int16([[-2048, 2047, 0]]), 12, [2047, -2048, -1])],
)
def test_monochrome1_is_the_right_way_round(tmp_path, values, bits, shown):
    assert load([dicom(tmp_path / "a.dcm", values, "MONOCHROME1", bits)])[0].ravel().tolist() == shown


def test_dicom_in_colour_and_of_mixed_types(tmp_path):
    assert np.array_equal(load([dicom(tmp_path / "a.dcm", colours := noise(4, 6, 3), "RGB")])[0], colours)
    dicom(tmp_path / "a.dcm", np.int16([[-1000]]))
    dicom(tmp_path / "b.dcm", np.uint16([[60000]]))
    assert [each.item() for each in load(tmp_path)] == [-1000, 60000]
    (tmp_path / "b.dcm").write_bytes((tmp_path / "b.dcm").read_bytes()[:-2])
    with pytest.raises(kb.ImageError, match=r"b\.dcm cannot be read"):
        load(tmp_path)


@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(("bands", "dtype"), [(2, "u2"), (4, "u1"), (13, "u2"), (200, "i2"), (3, "f4"), (6, "f2")])
def test_the_bands_of_a_tiff_keep_their_values(tmp_path, bands, dtype, planes):
    values = noise(20, 24, bands).astype(dtype)
    stored = values if planes == "contig" else values.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=planes, compression="zlib")
    for options in ({}, {"color_mode": bands}):
        (found,) = load(tmp_path, **options)
        assert found.dtype == dtype and np.array_equal(found, values)
    (small,) = load(tmp_path, max_side=12)
    np.testing.assert_allclose(small.mean(axis=(0, 1), dtype=float), values.mean(axis=(0, 1), dtype=float), atol=4)
    with pytest.raises(kb.ImageError, match=f"{bands} channels, where the batches have 5"):
        load(tmp_path, color_mode=5)


@pytest.mark.parametrize(("extra", "as_rgb"), [("unspecified", [50, 60, 70]), ("unassalpha", [255, 255, 255])])
def test_a_band_is_opacity_only_if_the_file_says_so(tmp_path, extra, as_rgb):
    values = np.full((4, 4, 4), (50, 60, 70, 0), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb", extrasamples=[extra])
    assert load(tmp_path)[0][0, 0].tolist() == as_rgb and np.array_equal(load(tmp_path, color_mode=4)[0], values)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_sixteen_bits_that_would_leave_few_shades_are_refused(tmp_path, suffix):
    dark, bright = (tmp_path / f"{name}{suffix}" for name in ("dark", "bright"))
    Image.fromarray(values := np.arange(4096, dtype=np.uint16).reshape(64, 64)).save(dark)
    Image.fromarray(values * 16).save(bright)
    for make in (load, lambda source: kb.build_pack(source, tmp_path / "a.pack"), kb.ImageDataset):
        with pytest.raises(kb.InputError, match=rf'dark\{suffix} reach only 4,095.*16 shades.*dtype="uint16"'):
            make([dark])
    assert np.array_equal(load([dark], dtype="uint16")[0][:, :, 0], values)
    training = loader([dark, bright], label_mode=None)
    assert training[0].max(axis=(1, 2, 3)).tolist() == [16, 255] and training.like([dark])[0].max() == 16
