"""Object stores: an S3-compatible server on loopback, behind a layer that counts bytes and can fail."""

import io
import json
import logging
import shutil
import threading

import fsspec
import numpy as np
import pytest
from containers import samples, write_parquet, write_tar
from helpers import load, noise, painted, sequence
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3 import s3_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from PIL import Image
from werkzeug.serving import make_server

import keras_buckets as kb
from keras_buckets.cli import main

COUNT = 40


class Store:
    def __init__(self):
        self.app, self.sent, self.faults, self.requests = DomainDispatcherApplication(create_backend_app), 0, 0, []

    def __call__(self, environ, respond):
        if self.faults and environ["REQUEST_METHOD"] == "GET":
            self.faults -= 1
            respond("502 Bad Gateway", [("Content-Length", "0")])
            return [b""]
        self.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        body = list(self.app(environ, respond))
        self.sent += sum(map(len, body))
        return body


def png(pixels):
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "PNG")
    return out.getvalue()


@pytest.fixture(scope="module")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store()
    server = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    store.options = {
        "key": "test",
        "secret": "test",
        "client_kwargs": {"endpoint_url": f"http://127.0.0.1:{server.server_port}", "region_name": "eu-west-1"},
    }
    store.files = fsspec.filesystem("s3", **store.options)
    store.files.mkdir("scans")
    yield store
    server.shutdown()


def test_a_long_listing_and_worker_processes(s3):
    backend = s3_backends[DEFAULT_ACCOUNT_ID]["global"]
    for number in range(1000):  # A listing comes in pages of a thousand names, and these fill the first.
        backend.put_object("scans", f"many/.{number}.txt", b"")
    s3.files.pipe("scans/many/unlisted.png", png(noise(4, 4)))
    s3.files.pipe(
        {f"scans/many/{row:04}.png": png(np.full((4, 4 + row % 2), row % 256, np.uint8)) for row in range(COUNT)}
    )
    s3.files.pipe(
        "scans/labels.csv", ("filename,label\n" + "".join(f"{row:04}.png,{row}\n" for row in range(COUNT))).encode()
    )
    remote = {"storage_options": s3.options}
    with pytest.warns(kb.BucketsWarning, match=r"Left out 1 image.*\n.*many/unlisted\.png"):
        table = kb.build_index("s3://scans/many", labels="s3://scans/labels.csv", **remote)
    kb.write_index(table, "s3://scans/index.pkl", **remote)
    assert kb.read_index("s3://scans/index.pkl", **remote)["filename"][1] == "s3://scans/many/0001.png"
    with sequence("s3://scans/index.pkl", workers=2, use_multiprocessing=True, **remote) as seq:
        pairs = [(int(label), int(image.max())) for x, y in seq for image, label in zip(x, y, strict=True)]
    assert sorted(pairs) == [(row, row % 256) for row in range(COUNT)]


def test_ranges_retries_and_packing(s3, tmp_path, capsys):
    pixels = noise(900, 900, 3)
    s3.files.pipe("scans/large/a b.png", png(pixels))
    remote = {"storage_options": s3.options}
    s3.faults = 2
    kb.build_index("s3://scans/large/", **remote)
    s3.sent, s3.requests = 0, []
    table = kb.build_index("s3://scans/large/", **remote)
    assert s3.sent < table["file_size"][0] / 20 and not s3.faults
    assert s3.requests.count(("HEAD", "/scans/large/a b.png")) == 1 and table["file_mtime"][0] > 1e9
    s3.faults = 2
    np.testing.assert_array_equal(load(table, **remote)[0], pixels)
    kb.write_index(table, tmp_path / "index.pkl")
    assert (
        main(
            [
                "pack",
                str(tmp_path / "index.pkl"),
                "-o",
                str(tmp_path / "a.pack"),
                "--storage-options",
                json.dumps(s3.options),
            ]
        )
        == 0
    )
    s3.files.rm("scans/large/a b.png")
    np.testing.assert_array_equal(load(table, pack=tmp_path / "a.pack")[0], pixels)
    with pytest.raises(kb.ImageError, match=r"s3://scans/large/a b\.png.*no such file"):
        load(table, **remote)


def test_each_image_of_a_remote_shard_costs_one_request(s3, tmp_path):
    images, remote = [png(noise(50, 50, seed=row)) for row in range(6)], {"storage_options": s3.options}
    s3.files.pipe("scans/shards/0.tar", write_tar(tmp_path / "a.tar", samples(images)).read_bytes())
    write_parquet(tmp_path / "a.parquet", {"image": images, "label": range(6, 12)})
    s3.files.pipe("scans/shards/1.parquet", (tmp_path / "a.parquet").read_bytes())
    kb.write_index(kb.build_index("s3://scans/shards/*", **remote), "s3://scans/shards.pkl", **remote)
    table = kb.read_index("s3://scans/shards.pkl", **remote)
    batches = kb.BucketLoader(table, label_mode=None, color_mode="grayscale", shuffle=False, workers=0, **remote)
    s3.requests = []
    assert [png(image[:, :, 0]) for image in batches[0]] == images * 2
    assert [method for method, _ in s3.requests].count("GET") == len(s3.requests) == 12


def test_a_loose_object_costs_one_request_and_failures_are_tried_in_one_layer(s3, monkeypatch):
    monkeypatch.setattr("keras_buckets.sources.remote._RETRY_PAUSES", (0.01,) * 3)
    s3.files.pipe("scans/one/a.png", png(noise(5, 5)))
    batches = kb.BucketLoader("s3://scans/one", label_mode=None, cache=None, storage_options=s3.options)
    s3.requests = []
    assert batches[0].shape == (1, 5, 5, 3) and s3.requests == [("GET", "/scans/one/a.png")]
    s3.faults = 100
    with pytest.raises(kb.ImageError, match="502 Bad Gateway"):
        batches[0]
    asked, s3.faults = 100 - s3.faults, 0
    assert asked == 4


def test_a_zip_archive(tmp_path):
    kb.write_index(painted(tmp_path / "set" / "pages" / "cats"), tmp_path / "set" / "index.csv")
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path / "set")
    shutil.rmtree(tmp_path / "set")
    table = kb.build_index(f"zip://pages::{archive}", labels="inferred")
    assert set(table["label"]) == {"cats"} and len(kb.build_index(f"zip://::{archive}")) == 11
    kb.build_pack(table, tmp_path / "a.pack")
    for source, how in (
        (table, {"workers": 4}),
        (f"zip://index.csv::{archive}", {"workers": 2, "use_multiprocessing": True}),
        (table, {"pack": tmp_path / "a.pack"}),
    ):
        assert [image.max() for image in load(source, **how)] == list(range(11))
