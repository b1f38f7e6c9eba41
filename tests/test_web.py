"""Files on web servers of every kind, on loopback."""

import collections
import email.utils
import http.server
import io
import os
import re
import threading
import time
import urllib.parse

import numpy as np
import pandas as pd
import pytest
from containers import encoded, samples, write_parquet, write_tar, write_zip
from helpers import epoch_bytes, load, noise, painted

import keras_buckets as kb


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        web = self.server
        web.requests.append((self.command, self.path))
        status, headers = web.answers.pop(0) if web.answers else web.always.get(self.path, (None, None))
        if status is None and web.together is not None:
            web.together.wait(10)
        if status is None and os.path.isdir(self.translate_path(self.path)):
            return super().send_head()
        try:
            with open(self.translate_path(self.path), "rb") as file:
                data = file.read()
        except OSError:
            status, headers = status or 404, headers or {}
        if status is not None:
            data = b""
        elif web.ranges and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            status, headers, data = 206, {}, data[int(part[1]) : int(part[2]) + 1]
        self.send_response(status or 200)
        length = {"Content-Length": len(data)} if web.lengths else {}
        for key, value in ((headers or {"Last-Modified": self.date_time_string(10**9)}) | length).items():
            self.send_header(key, str(value))
        self.end_headers()
        return io.BytesIO(data)

    def list_directory(self, path):
        links = ["?C=N;O=D", *(urllib.parse.quote(x.name) + "/" * x.is_dir() for x in os.scandir(path))]
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        return io.BytesIO("".join(f'<a href="{link}">a link</a>' for link in links).encode())

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size, ranges, lengths, together = 256, True, True, None


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_buckets.sources.remote._RETRY_PAUSES", (0.01,) * 3)
    with Server(("127.0.0.1", 0), lambda *given: Handler(*given, directory=tmp_path)) as server:
        server.requests, server.answers, server.always = [], [], {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def on(web, table, *columns):
    return table.assign(**{name: web.url + "/" + table[name].str.rpartition("/")[2] for name in ("filename", *columns)})


@pytest.mark.parametrize("pool", [{"use_multiprocessing": False}, {"use_multiprocessing": True}])
@pytest.mark.parametrize("kind", [kb.BucketLoader, kb.BucketSequence])
def test_many_requests_are_in_flight_and_each_file_is_asked_for_once(tmp_path, web, pool, kind):
    """The server answers only once 64 requests wait, though the batches have two rows."""
    table = painted(tmp_path, [(8, 8)] * 128)
    options = {"batch_size": 2, "label_mode": "raw", "workers": 2}
    with kind(on(web, table), **options, **pool) as loader:
        web.together, web.requests = threading.Barrier(64), []
        assert epoch_bytes(loader) == epoch_bytes(kind(table, **options))
        assert epoch_bytes(loader, 1) == epoch_bytes(kind(table, **options), 1)  # This one comes from the cache.
    assert sorted(web.requests) == [("GET", f"/{row:03}.png") for row in range(128)]


def test_reading_ahead_is_bounded_and_covers_masks(tmp_path, web, monkeypatch):
    table = painted(tmp_path, [(8, 8)] * 200)
    table = table[:100].assign(mask=table["filename"][100:].to_numpy())
    options = {"y_col": "mask", "label_mode": "segmentation", "batch_size": 2, "max_queue_size": 2, "shuffle": False}
    monkeypatch.setattr("keras_buckets.load.prefetch._FILES_AHEAD", 30)
    with kb.BucketLoader(on(web, table, "mask"), **options) as loader:
        web.requests, web.together = [], threading.Barrier(32)
        assert loader[0][1].max() == 101 and len(web.requests) == 32
        web.together = None
        assert [y.max() for _, y in loader] == list(range(101, 200, 2))


@pytest.mark.parametrize("how", [{}, {"ranges": False}, {"ranges": False, "lengths": False}])
@pytest.mark.parametrize("name", ["a.tar", "a.zip", "a.parquet", "loose/"])
def test_containers_and_files_are_read_with_or_without_ranges(tmp_path, web, how, name):
    pixels = [noise(90, 90, 3, seed=row) for row in range(6)]
    images = {f"{row}.png": encoded(each) for row, each in enumerate(pixels)}
    write_tar(tmp_path / "a.tar", samples(list(images.values())))
    write_zip(tmp_path / "a.zip", images)
    write_parquet(tmp_path / "a.parquet", {"image": list(images.values())})
    (tmp_path / "loose").mkdir()
    for each, data in images.items():
        (tmp_path / "loose" / each).write_bytes(data)
    vars(web).update(how)
    table = kb.build_index(f"{web.url}/{name}")
    assert set(table["file_mtime"]) == {10**9}
    loader = kb.BucketLoader(table, label_mode=None, shuffle=False, workers=2)
    web.requests = []
    assert np.array_equal(loader[0], pixels)
    assert web.requests == [] if how and name != "loose/" else [each for each, _ in web.requests] == ["GET"] * 6


def test_a_large_container_without_ranges_is_refused_by_its_cause(tmp_path, web, monkeypatch):
    write_tar(tmp_path / "a.tar", samples([encoded(noise(90, 90, 3))] * 9))
    web.ranges = False
    monkeypatch.setenv("KERAS_BUCKETS_MAX_MEMBER_BYTES", "100000")
    with pytest.raises(kb.InputError, match="a server that ignores Range"):
        kb.build_index(f"{web.url}/a.tar")


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.parametrize(
    ("status", "words", "tries"),
    [(403, "403 Forbidden", 1), (503, "503 Service Unavailable", 4), (404, "no such file", 1)],
)
def test_an_answer_is_called_what_it_is_and_tried_in_one_layer(tmp_path, web, status, words, tries, processes):
    table = on(web, painted(tmp_path, [(8, 8)]))
    with kb.BucketLoader(table, use_multiprocessing=processes, workers=1) as loader:
        web.always["/000.png"], web.requests = (status, {}), []
        with pytest.raises(kb.ImageError, match=rf"000\.png cannot be read: .*{words}"):
            loader[0]
        assert len(web.requests) == tries
    with pytest.raises(kb.ImageError, match=words):
        kb.build_index(table[["filename"]])


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(tmp_path, web, as_date, monkeypatch):
    loader, slept = kb.BucketLoader(on(web, painted(tmp_path, [(8, 8)])), workers=0, cache=None), []
    monkeypatch.setattr(
        "keras_buckets.sources.remote.time", type("Clock", (), {"sleep": slept.append, "time": time.time})
    )
    web.answers = [(429, {"Retry-After": email.utils.formatdate(time.time() + 30, usegmt=True) if as_date else 30})]
    assert loader[0][0].shape == (1, 8, 8, 3) and slept == [pytest.approx(30, abs=5)]
    web.answers = [(503, {"Retry-After": 86400})]
    with pytest.raises(kb.ImageError, match="503"):
        loader[0]


def test_a_busy_server_is_indexed_and_one_that_is_gone_is_no_missing_file(tmp_path, web):
    names = on(web, painted(tmp_path, [(8, 8)]))[["filename"]]
    web.answers = [(503, {})] * 3
    assert len(kb.build_index(names)) == 1
    web.shutdown(), web.server_close()
    with pytest.raises(kb.ImageError, match="connect"):
        kb.build_index(names)


def test_names_are_those_on_the_disk(tmp_path, web):
    classes = ["50% off", "Köln", "a+b", "great dane"]
    for name in classes:
        painted(tmp_path / "set" / name, [(8, 8)])
    painted(tmp_path / "set" / "pug", [(8, 8)] * 2)
    (tmp_path / "set/pug/000.png").rename(tmp_path / "set/pug/#1?.png")
    table = kb.build_index(f"{web.url}/set/", labels="inferred")
    assert table["label"].tolist() == [*classes, "pug", "pug"] and [each.max() for each in load(table)] == [0] * 5 + [1]
    labels = pd.DataFrame({"filename": [f"{name}/000.png" for name in classes], "label": classes})
    with pytest.warns(kb.BucketsWarning, match="Left out 2 images"):
        assert len(load(kb.build_index(f"{web.url}/set/", labels=labels))) == 4
    web.always["/set/pug/"] = 404, {}
    with pytest.raises((kb.InputError, OSError), match=r"no such file or folder: .*/set/pug/"):
        kb.build_index(f"{web.url}/set/")


def test_a_signed_address_is_sent_as_it_is(tmp_path, web):
    painted(tmp_path, [(8, 8)])
    load(kb.build_index(pd.DataFrame({"filename": [f"{web.url}/000.png?key=a%2Fb%3D&c=d"]})))
    assert list(collections.Counter(path for _, path in web.requests)) == ["/000.png?key=a%2Fb%3D&c=d"]


def test_a_pack_serves_an_index_that_knows_no_times(tmp_path, web):
    table = on(web, painted(tmp_path, [(8, 8)] * 2)).assign(file_mtime=0.0)
    kb.build_pack(table, tmp_path / "a.pack", workers=0)
    assert kb.BucketLoader(table, pack=tmp_path / "a.pack", shuffle=False)[0][0].max(axis=(1, 2, 3)).tolist() == [0, 1]
    with pytest.raises(kb.PackError, match="other versions"):
        kb.BucketLoader(table.assign(file_mtime=5.0), pack=tmp_path / "a.pack")
