import gc
import itertools
import linecache
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from helpers import epoch_bytes, eventually, noisy, painted, python, script, sequence, workers

import keras_buckets as kb

PROCESSES = {"workers": 2, "use_multiprocessing": True}
POOLS = [{"workers": 0}, {"workers": 3, "use_multiprocessing": False}, PROCESSES]
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def shared_memory():
    with open("/proc/self/maps") as maps:
        mapped = [line for line in maps if "memfd:keras_buckets" in line or "/dev/shm/psm_" in line]
    return mapped + [fd.name for fd in os.scandir("/proc/self/fd") if "memfd:keras_buckets" in os.path.realpath(fd)]


@pytest.fixture(autouse=True)
def nothing_left_from_other_tests():
    gc.collect()


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_the_same_bytes_from_any_pool_in_any_order(tmp_path, suffix):
    table = noisy(tmp_path, [(16, 24), (24, 16), (9, 9)] * 9, suffix)
    expected = epoch_bytes(kb.BucketSequence(table, batch_size=4, workers=0), 2)
    for pool in POOLS[1:]:
        with kb.BucketSequence(table, batch_size=4, max_queue_size=2, **pool) as seq:
            assert epoch_bytes(seq, 2) == expected
            seq.set_epoch(2)
            order = np.random.default_rng(0).integers(len(seq), size=60)
            with ThreadPoolExecutor(3) as readers:
                for index, (x, _) in zip(order, readers.map(seq.__getitem__, order), strict=True):
                    assert x.tobytes() == expected[index][0][1]


@pytest.mark.parametrize("pool", POOLS)
def test_a_batch_or_a_view_of_it_is_never_overwritten(tmp_path, pool):
    with sequence(painted(tmp_path, [(8, 8)] * 60), batch_size=1, max_queue_size=2, **pool) as seq:
        held = [(x[0, 2:4].T, y) for x, y in seq]
        seq.on_epoch_end()
        for x, _ in seq:
            x[...] = 255
    assert all((view == y).all() for view, y in held)


@pytest.mark.parametrize("pool", POOLS)
def test_an_error_in_a_worker_names_row_and_file_and_keeps_its_cause(tmp_path, pool):
    def transform(image):
        return {"image": image} if image.max() != 17 else {}["key"]

    seq = sequence(painted(tmp_path, [(8, 8)] * 20), batch_size=2, transform=transform, **pool)
    with pytest.raises(kb.WorkerError, match=r"row 17, .*017\.png.*KeyError") as caught:
        list(seq)
    assert isinstance(caught.value.__cause__, KeyError) and not workers()


def test_a_worker_that_dies_is_an_error_and_the_next_read_starts_anew(tmp_path):
    def transform(image):
        return {"image": image} if image.max() != 17 else os._exit(3)

    table = painted(tmp_path, [(8, 8)] * 20)
    dying = sequence(table, batch_size=2, transform=transform, **PROCESSES)
    start = time.monotonic()
    with pytest.raises(kb.WorkerError, match="exited with status 3"):
        list(dying)
    assert time.monotonic() - start < 10
    with sequence(table, batch_size=1, max_queue_size=1, **PROCESSES) as seq:
        seq[0]
        for worker in workers():
            worker.kill()
        start = time.monotonic()
        with pytest.raises(kb.WorkerError, match="killed by signal 9"):
            list(seq)
        assert time.monotonic() - start < 10 and not workers()
        assert len(list(seq)) == 20


def test_batches_are_read_in_other_processes_that_persist_and_load_no_framework(tmp_path):
    def transform(image):
        time.sleep(0.02)
        print("output must not reach the pipe")
        heavy = bool({"keras", "tensorflow", "jax", "torch", "pandas"} & set(sys.modules))
        return {"image": np.full(image.shape, -1 if heavy else os.getpid(), np.int32)}

    seq = sequence(painted(tmp_path, [(8, 8)] * 40), batch_size=2, transform=transform)
    seq.workers, seq.use_multiprocessing = 2, True
    assert (seq.workers, seq.use_multiprocessing) == (1, False)
    pids = set()
    for _ in range(3):
        pids |= {int(pid) for x, _ in seq for pid in x[:, 0, 0, 0]}
        seq.on_epoch_end()
    assert pids == {worker.pid for worker in workers()} and len(pids) == 2
    seq.close()


def test_an_unpicklable_transform(tmp_path):
    lock, table = threading.Lock(), painted(tmp_path)

    def transform(image):
        with lock:
            return {"image": image}

    with pytest.raises(kb.InputError, match="use_multiprocessing=False"):
        sequence(table, transform=transform, **PROCESSES)[0]
    large = table.iloc[[0] * 1000]
    assert len(sequence(large, batch_size=4, transform=transform, workers=2)[0][0]) == 4


@linux
@pytest.mark.parametrize("memfd", ["python", "libc", None])
@pytest.mark.parametrize("how", ["close", "collect"])
def test_nothing_is_left_behind(tmp_path, monkeypatch, how, memfd):
    if memfd != "python":  # As in conda's and uv's Pythons.
        monkeypatch.delattr(os, "memfd_create")
    if memfd is None:  # As on macOS and Windows.
        monkeypatch.setattr("keras_buckets.shared_memory._anonymous_file", lambda: None)
        monkeypatch.delattr(os, "fork")
    table = painted(tmp_path)  # The first progress bar of a process starts a thread that stays.
    threads = threading.active_count()
    seq = sequence(table, batch_size=2, cache="1MB", **PROCESSES)
    assert sorted(int(image.max()) for x, _ in seq for image in x) == list(range(11))
    x, y = seq[0]
    assert len(workers()) == 2 and shared_memory()
    named = {line.split()[-1] for line in shared_memory() if "/dev/shm/" in line}
    assert bool(memfd) == (not named)  # So a small /dev/shm is no limit on Linux.
    if how == "close":
        seq.close()
    else:
        del seq
    assert not workers() and x.max(axis=(1, 2, 3)).tolist() == y.tolist()
    del x
    assert not shared_memory() and not any(map(os.path.exists, named)) and threading.active_count() <= threads


@linux
def test_memory_is_freed_at_once_when_workers_are_ended_in_the_middle_of_a_task(tmp_path):
    def stall(image):
        time.sleep(60 * bool(image.max()))
        return {"image": image}

    seq = sequence(painted(tmp_path, [(8, 8)] * 4), batch_size=1, shuffle=False, transform=stall, **PROCESSES)
    seq[0]
    gc.disable()
    try:
        del seq
        assert not workers() and not shared_memory()
    finally:
        gc.enable()


@linux
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_killed_parent_leaves_no_worker(tmp_path, sent):
    painted(tmp_path / "images")
    program = script(
        tmp_path,
        """
        import pathlib, signal, time
        import jax, keras_buckets as kb

        def stuck(image):
            pathlib.Path("busy").touch()
            time.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        list(kb.jax.JaxDataLoader(kb.ImageDataset("images", transform=stuck), jax.random.key(0), num_workers=2))
        """,
    )
    parent = subprocess.Popen([sys.executable, program], cwd=tmp_path, start_new_session=True, stderr=subprocess.PIPE)
    try:
        eventually((tmp_path / "busy").exists, 60)
        children = workers(parent.pid)
        os.killpg(parent.pid, sent)
        errors = parent.communicate(timeout=20)[1].decode()
    finally:
        parent.kill()
    assert len(children) == 2 and errors.count("Traceback") == (sent == signal.SIGINT)
    eventually(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))


@linux
def test_a_script_without_a_main_guard_and_a_forked_child(tmp_path):
    painted(tmp_path / "images")
    program = script(
        tmp_path,
        """
        import os, keras, keras_buckets as kb

        print("once", flush=True)
        keras.ops.ones(3) + 1
        def brighter(image):
            return {"image": image + 1}
        seq = kb.BucketSequence("images", label_mode=None, transform=brighter, workers=2, use_multiprocessing=True)
        def total():
            return sum(int(image.max()) for x in seq for image in x)
        print(total(), flush=True)
        if not (child := os.fork()):
            print(total(), flush=True)
            seq.close()
            os._exit(0)
        os.waitpid(child, 0)
        print(total())
        """,
    )
    assert python(program, cwd=tmp_path, KERAS_BACKEND="jax").stdout.split() == ["once", "66", "66", "66"]


@linux
def test_fifty_epochs_with_validation_leave_resources_level(tmp_path):
    import keras
    from models import brightest

    table, me, counts = painted(tmp_path), psutil.Process(), []
    earlier = set(threading.enumerate())

    def count(epoch, logs):
        ours = sum(thread.name == "keras_buckets" for thread in set(threading.enumerate()) - earlier)
        counts.append((len(workers()), ours, me.num_fds(), me.memory_info().rss))

    with sequence(table, batch_size=2, **PROCESSES) as seq, seq.like(table) as validation:
        watch = keras.callbacks.LambdaCallback(on_epoch_end=count)
        brightest(False).fit(seq, validation_data=validation, epochs=50, verbose=0, callbacks=[watch])
        assert len(shared_memory()) <= 2 * (2 * (10 + 5 + 1) + 2)  # Each has its buffers and its cache.
    assert counts[-1][:2] == counts[1][:2] == (4, 4)
    assert counts[-1][2] <= counts[1][2] and counts[-1][3] < 1.1 * counts[1][3]


@linux
def test_a_workers_memory_does_not_depend_on_the_table(tmp_path):
    table, private = painted(tmp_path / ("long name " * 10), [(8, 8)]), []
    for rows in (64, 400_000):
        with sequence(table.iloc[[0] * rows], batch_size=32, workers=1, use_multiprocessing=True) as seq:
            assert sum(len(seq[index % len(seq)][0]) for index in range(300)) == 9600
            private += [worker.memory_info().rss - worker.memory_info().shared for worker in workers()]
    assert len(private) == 2 and private[1] - private[0] < 10e6


@pytest.mark.parametrize("cache", [None, "1MB"])
def test_ctrl_c_at_any_line_leaves_the_batches_right(tmp_path, cache):
    table, package = painted(tmp_path, [(8, 8)] * 12), os.path.dirname(kb.__file__)

    def interrupted(seq, lines):
        def trace(frame, event, argument):
            nonlocal lines
            if not frame.f_code.co_filename.startswith(package):
                return None
            # Python never handles a signal between the end of a `with` block and the call that leaves it.
            is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
            if event == "line" and not is_with and (lines := lines - 1) < 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            seq[1]
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    for lines in itertools.count():
        with sequence(table, batch_size=2, cache=cache, workers=2, use_multiprocessing=False, max_queue_size=2) as seq:
            seq[0]
            if not interrupted(seq, lines):
                break
            for _ in range(2):
                batches = list(seq)
                assert all((x[:, 0, 0, 0] == y).all() for x, y in batches), lines
                assert sorted(np.concatenate([y for _, y in batches])) == list(range(12))
    assert lines > 100


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_batch_that_a_forked_child_holds_is_not_overwritten_and_buffers_stay_bounded(tmp_path):
    def check(x, y, go):
        go.wait()
        os._exit(int((x[:, 0, 0, 0] != y).any()))

    context, children = multiprocessing.get_context("fork"), []
    go = context.Event()
    with sequence(painted(tmp_path, [(8, 8)] * 80), batch_size=2, max_queue_size=2, **PROCESSES) as seq:
        for step, (x, y) in enumerate(seq):
            if step < 24:
                children.append(context.Process(target=check, args=(x, y, go)))
                children[-1].start()
        go.set()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0] * 24 and len(shared_memory()) < 20


@linux
def test_restarting_the_workers_under_a_cache_leaks_no_buffers(tmp_path):
    def used():
        files = [fd.path for fd in os.scandir("/proc/self/fd") if "memfd:keras_buckets" in os.path.realpath(fd)]
        return sum({os.stat(path).st_ino: os.stat(path).st_blocks for path in files}.values())

    blocks = []
    with sequence(painted(tmp_path, [(200, 200)] * 60), batch_size=4, cache="1MB", **PROCESSES) as seq:
        for _ in range(4):
            seq.workers = 1
            assert sum(len(y) for _, y in seq) == 60
            blocks.append(used())
    assert 0 < blocks[-1] < 1.5 * blocks[0]


def test_evaluating_in_a_loop_piles_up_no_workers(tmp_path):
    from models import brightest

    table, model = painted(tmp_path, [(8, 8)] * 4), brightest(False)
    seq = sequence(table, workers=1, use_multiprocessing=True)
    alive = []
    for _ in range(6):
        model.evaluate(seq.like(table), verbose=0)
        alive.append(len(workers()))
    assert max(alive) <= 2


def test_workers_are_shown_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with sequence(painted(tmp_path), **PROCESSES) as seq:
        seq[0]
        assert [worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers()] == ["-1"] * 2


@linux
def test_a_system_that_cannot_give_pages_back_or_limits_file_size(tmp_path):
    painted(tmp_path / "images", [(800, 800)])
    program = """
        import errno, mmap, resource, jax, numpy as np, keras_buckets as kb

        class Map(mmap.mmap):
            def madvise(self, *arguments):
                raise OSError(errno.ENOSYS, "Function not implemented")

        mmap.mmap = Map
        print(len(list(kb.jax.JaxDataLoader([np.zeros(100)] * 64, jax.random.key(0), 2, num_workers=1))))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, 10**7))
        try:
            kb.BucketLoader("images", label_mode=None, workers=1, use_multiprocessing=True)[0]
        except kb.WorkerError as error:
            print(error)
    """
    count, refusal = python(script(tmp_path, program), cwd=tmp_path).stdout.splitlines()
    assert count == "32" and "ulimit -f" in refusal and "use_multiprocessing=False" in refusal
