"""The first epoch from a server that takes 40 ms for each request: this package against 64 plain threads.

    python scripts/benchmarks/remote.py [--photos DIR] [--images 1500]

A server on loopback gives the photos as loose files, a tar file and a Parquet file, over HTTP and as an S3 bucket. Each
turn starts a new loader, and the photos are shrunk to 256. The threads keep their connections open, and are told where
each photo lies in its container. The server shares the cores with the loaders.
"""

import asyncio
import io
import multiprocessing
import socket
import tarfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import common
import containers
import cv2
import numpy as np
import pandas as pd
import peers

import keras_buckets as kb

THREADS, SIDE = 64, 256
Place = tuple[str, dict[str, str]]  # An object's name, and the header that asks for a part of it.


def serve(listener: socket.socket, objects: dict[str, bytes], delay: Any) -> None:
    from aiohttp import web

    async def answer(request: Any) -> Any:
        await asyncio.sleep(delay.value)
        if (data := objects.get(request.path.removeprefix("/photos/"))) is None:
            return web.Response(status=404)
        headers = {"Last-Modified": "Sat, 01 Jan 2000 00:00:00 GMT", "ETag": '"0"'}
        if "Range" not in request.headers:
            return web.Response(body=data, headers=headers)
        start, stop, _ = request.http_range.indices(len(data))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return web.Response(body=data[start:stop], status=206, headers=headers)

    application = web.Application()
    application.router.add_get("/{name:.*}", answer)
    web.run_app(application, sock=listener, backlog=1024, print=None, access_log=None)


def stored(photos: list[bytes]) -> tuple[dict[str, bytes], dict[str, list[Place]]]:
    """The objects of the server, and for each way of storing, where every photo lies."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    objects = {f"{row:06}.jpg": data for row, data in enumerate(photos)}
    places: dict[str, list[Place]] = {"loose": [(name, {}) for name in objects]}
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        for name, data in objects.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "row_group_size": 100}
    pq.write_table(pa.table({"image": photos}), parquet := io.BytesIO(), **options)
    for kind, whole in (("tar", tar.getvalue()), ("parquet", parquet.getvalue())):
        objects[f"all.{kind}"], places[kind], start = whole, [], 0
        for data in photos:
            start = whole.index(data, start)
            places[kind].append((f"all.{kind}", {"Range": f"bytes={start}-{start + len(data) - 1}"}))
    return objects, places


def fetcher(protocol: str, address: str) -> Callable[[Place], bytes]:
    if protocol == "HTTP":
        import urllib3

        pool = urllib3.PoolManager(maxsize=THREADS)
        return lambda place: pool.request("GET", f"{address}/photos/{place[0]}", headers=place[1]).data
    import botocore.config
    import botocore.session

    config = botocore.config.Config(max_pool_connections=THREADS)
    client = botocore.session.get_session().create_client(
        "s3", "us-east-1", endpoint_url=address, aws_access_key_id="a", aws_secret_access_key="a", config=config
    )
    return lambda place: client.get_object(Bucket="photos", Key=place[0], **place[1])["Body"].read()


def with_threads(table: pd.DataFrame, places: list[Place], fetch: Callable[[Place], bytes]) -> peers.Epoch:
    sizes = common.shrunk_sizes(table, SIDE)
    batches = peers.Shuffled(peers.batches_of(kb.assign_batches(pd.DataFrame(sizes, columns=["height", "width"]))))

    def load(row: int) -> np.ndarray:
        image = cv2.imdecode(np.frombuffer(fetch(places[row]), np.uint8), cv2.IMREAD_COLOR_RGB)
        return cv2.resize(image, sizes[row, ::-1].tolist(), interpolation=cv2.INTER_AREA)

    def epoch() -> Any:
        cv2.setNumThreads(0)
        with ThreadPoolExecutor(THREADS) as pool:
            images = pool.map(load, np.concatenate(order := list(batches)))
            yield from ((np.stack([next(images) for _ in rows]), rows) for rows in order)

    return epoch


def with_loader(table: pd.DataFrame, storage: dict[str, Any]) -> peers.Epoch:
    def epoch() -> Any:
        options = {"label_mode": "raw", "max_side": SIDE, "batch_size": 32, "workers": common.WORKERS}
        with kb.BucketLoader(table, storage_options=storage, **options) as loader:
            yield from loader

    return epoch


def main() -> None:
    parser = common.parser(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--photos", type=Path, help="a folder of JPEG files; by default, rendered ones")
    parser.add_argument("--images", type=int, default=1500, help="images in the epoch (%(default)s)")
    parser.add_argument("--delay", type=float, default=0.04, help="seconds for each request (%(default)s)")
    parser.add_argument("--only", nargs="+", choices=["HTTP", "S3"], default=["HTTP", "S3"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", kb.BucketsWarning)
    photos = [data for _, data in containers.copies(containers.photos_in(arguments.photos), 0, arguments.images)]
    (objects, places), listener = stored(photos), socket.create_server(("127.0.0.1", 0))
    context, address = multiprocessing.get_context("spawn"), f"http://127.0.0.1:{listener.getsockname()[1]}"
    context.Process(target=serve, args=(listener, objects, delay := context.Value("d", 0)), daemon=True).start()
    rows = []
    for protocol, kind in ((protocol, kind) for protocol in arguments.only for kind in places):
        root = f"{address}/photos" if protocol == "HTTP" else "s3://photos"
        storage = {} if protocol == "HTTP" else {"key": "a", "secret": "a", "endpoint_url": address}
        delay.value = 0
        table = kb.build_index([f"{root}/{name}" for name in dict(places[kind])], storage_options=storage)
        table, delay.value = table.assign(label=range(len(photos))), arguments.delay
        epochs = {"threads": with_threads(table, places[kind], fetcher(protocol, address))}
        epochs["ours"] = with_loader(table, storage)
        runs = {name: peers.checked(epoch, len(table)) for name, epoch in epochs.items()}
        rates = common.race(runs, arguments.rounds, seconds=arguments.seconds, patience=np.inf)
        theirs, ours = map(np.median, rates.values())
        rows.append((protocol, kind, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs:.2f}"))
    common.show("Images a second", ["", "files", f"{THREADS} threads", "BucketLoader", "times the threads"], rows)


if __name__ == "__main__":
    main()
