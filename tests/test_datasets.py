import hashlib
import http.server
import io
import tarfile
import threading
import zipfile

import pytest

import keras_buckets as kb

BODY = b"x" * 5000


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            self.send_response(404 if "gone" in self.path else 200)
            body = self.path.encode() if "own" in self.path else BODY
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if "cut" in self.path else body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = 0, f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_a_file_is_downloaded_once(server, tmp_path):
    digest = hashlib.sha256(BODY).hexdigest()
    for path, sha256 in ((tmp_path, digest.upper()), (tmp_path / "a.zip", digest), (tmp_path / "a.zip", None)):
        assert kb.datasets.download(f"{server.url}/a.zip?x=1", path, sha256).read_bytes() == BODY
    assert server.requests == 1
    (tmp_path / "a.zip").write_bytes(b"stale")
    with pytest.warns(kb.BucketsWarning, match="again"):
        assert kb.datasets.download(f"{server.url}/a.zip", tmp_path, digest).read_bytes() == BODY


@pytest.mark.parametrize(
    ("name", "sha256", "message"), [("cut", None, "100 of 5,000"), ("gone", None, "404"), ("a", "00", "SHA-256")]
)
def test_a_failed_download_leaves_nothing(server, tmp_path, name, sha256, message):
    with pytest.raises((OSError, kb.InputError), match=message):
        kb.datasets.download(f"{server.url}/{name}", tmp_path / "a.zip", sha256)
    assert not list(tmp_path.iterdir())


def archive(path, names, link=None):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as zipped:
            for name in names:
                zipped.writestr(name, BODY)
        return path
    with tarfile.open(path, "w:gz") as tar:
        if link:
            member = tarfile.TarInfo("link")
            member.type, member.linkname = tarfile.SYMTYPE, link
            tar.addfile(member)
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(BODY)
            tar.addfile(member, io.BytesIO(BODY))
    return path


@pytest.mark.parametrize("suffix", [".zip", ".tar.gz"])
def test_extracting_once_and_only_into_the_folder(tmp_path, suffix):
    path = archive(tmp_path / f"set{suffix}", ["cats/a.png"])
    assert kb.datasets.extract(path) == tmp_path / "set" and (tmp_path / "set/cats/a.png").read_bytes() == BODY
    (tmp_path / "set/cats/a.png").write_bytes(b"edited")
    assert (kb.datasets.extract(path) / "cats/a.png").read_bytes() == b"edited"
    with pytest.raises(kb.InputError, match="did not come from this archive"):
        kb.datasets.extract(archive(path, ["dogs/b.png"]))
    for bad in ("../../escaped", str(tmp_path / "escaped")):
        with pytest.raises(kb.InputError, match="outside"):
            kb.datasets.extract(archive(tmp_path / "deep" / f"bad{suffix}", ["good", bad]))
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(kb.InputError, match="cannot be unpacked"):
        kb.datasets.extract(path, to=tmp_path / "deep" / "cut")
    assert [each.name for each in (tmp_path / "deep").iterdir()] == [f"bad{suffix}"] and not list(
        tmp_path.rglob("escaped")
    )


def test_a_link_that_leads_outside_is_refused(tmp_path):
    with pytest.raises(kb.InputError, match="link"):
        kb.datasets.extract(archive(tmp_path / "bad.tgz", ["link/escaped"], link=str(tmp_path)))
    assert not list(tmp_path.rglob("escaped"))


def test_a_download_never_gives_another_urls_file(server, tmp_path):
    for _ in range(2):
        for name in ("/own/v1/labels.csv", "/own/v2/labels.csv"):
            found = kb.datasets.download(server.url + name, tmp_path)
            assert (found.name, found.read_text()) == ("labels.csv", name)
    assert server.requests == 2
    assert kb.datasets.download(f"{server.url}/own/v3", tmp_path / "labels.csv").read_text() == "/own/v3"


def test_a_file_of_unknown_origin_is_compared_and_never_replaced(server, tmp_path):
    (tmp_path / "a.zip").write_bytes(BODY)
    for _ in range(2):
        assert kb.datasets.download(f"{server.url}/a.zip", tmp_path) == tmp_path / "a.zip"
    assert server.requests == 1
    (tmp_path / "a.zip").write_bytes(b"my own")
    with pytest.raises(kb.InputError, match="is not what the URL gives"):
        kb.datasets.download(f"{server.url}/a.zip", tmp_path / "a.zip")
    assert (tmp_path / "a.zip").read_bytes() == b"my own"


def test_extract_notices_any_change_of_the_archive(tmp_path):
    def write(labels, time=0):
        with tarfile.open(tmp_path / "data.tar", "w") as tar:
            for name, data in (("images.bin", bytes(2**21)), ("labels.csv", labels)):
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(data), time
                tar.addfile(member, io.BytesIO(data))
        return tmp_path / "data.tar"

    assert kb.datasets.extract(write(b"cat")) == kb.datasets.extract(write(b"cat", time=5))
    with pytest.raises(kb.InputError, match="did not come from this archive"):
        kb.datasets.extract(write(b"dog"))
