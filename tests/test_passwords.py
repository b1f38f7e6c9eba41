"""The password of a URL reaches no stored file and no message."""

import base64
import functools
import http.server
import threading
import traceback

import pytest
from helpers import painted

import keras_buckets as kb
from keras_buckets.cli import main

SECRET = "hunter2"


@pytest.fixture
def url(tmp_path, monkeypatch):
    """The address of some images, with the password that their server demands."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] != "Basic " + base64.b64encode(f"anna:{SECRET}".encode()).decode():
                return self.send_error(401)
            return super().send_head()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    painted(tmp_path / "served")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://anna:{SECRET}@127.0.0.1:{server.server_port}"
        server.shutdown()


def remote_table(tmp_path, url):
    table = kb.build_index(tmp_path / "served").head(2)
    return table.assign(filename=[f"{url}/000.png", f"{url}/001.png"], mask=f"{url}/002.png", file_mtime=0.0)


@pytest.mark.parametrize("suffix", ["pkl", "parquet", "csv", "json"])
def test_an_index_leaves_the_password_out(tmp_path, url, suffix):
    table = remote_table(tmp_path, url)
    with pytest.warns(kb.BucketsWarning, match="passwords in .* storage_options"):
        kb.write_index(table, tmp_path / f"index.{suffix}")
    stored = kb.read_index(tmp_path / f"index.{suffix}")
    assert SECRET not in stored.to_csv() and stored["mask"][0].endswith("/002.png") and SECRET in table["mask"][0]


def test_a_pack_of_several_hosts_leaves_it_out(tmp_path, url):
    table = remote_table(tmp_path, url)
    table.loc[1, "filename"] = str(tmp_path / "served" / "001.png")
    kb.build_pack(table, tmp_path / "images.pack", workers=0)
    assert SECRET.encode() not in (tmp_path / "images.pack").read_bytes()
    loader = kb.BucketLoader(table, label_mode=None, shuffle=False, pack=tmp_path / "images.pack", workers=0)
    assert [x.max() for x in loader] == [0, 1]


def test_no_error_or_traceback_shows_it(tmp_path, url, capsys):
    gone = remote_table(tmp_path, url).assign(filename=f"{url}/gone.png")
    for action in (
        lambda: kb.build_index([*gone["filename"]]),
        lambda: kb.BucketLoader(gone, label_mode=None, workers=0)[0],
        lambda: kb.read_index(f"{url}/gone.csv"),
        lambda: kb.datasets.download(f"{url}/gone.zip", tmp_path),
    ):
        with pytest.raises((kb.InputError, OSError), match="gone") as caught:
            action()
        assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert main(["info", f"{url}/gone.csv"]) == 2 and SECRET not in "".join(capsys.readouterr())


def test_a_download_uses_it_and_does_not_keep_it(tmp_path, url):
    found = kb.datasets.download(f"{url}/000.png", tmp_path / "new" / "a.png")
    assert found.read_bytes() == (tmp_path / "served" / "000.png").read_bytes()
    assert not any(SECRET.encode() in each.read_bytes() for each in found.parent.iterdir())
