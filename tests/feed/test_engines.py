"""The examples in scripts/distributed, in real processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, noisy, python, script

import keras_buckets as kb

EXAMPLES = ROOT / "scripts" / "distributed"
SIZES = [(8, 8)] * 11 + [(8, 12)] * 9 + [(12, 8)] * 1


def free_address():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{server.getsockname()[1]}"


def launches(engine):
    """The example, and for each process its launcher, arguments and environment."""
    first, second = free_address(), free_address()
    if engine == "jax devices":
        two = {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
        return "jax_data_parallel.py", [([], ["--batch-size", 4], two)]
    if engine == "jax processes":
        flags = ["--batch-size", 2, "--coordinator", first, "--processes", 2, "--process"]
        environment = {
            "KERAS_BACKEND": "jax",
            "JAX_COORDINATOR_BIND_ADDRESS": first,
        }
        return "jax_data_parallel.py", [([], [*flags, rank], environment) for rank in range(2)]
    if engine == "torchrun":
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
        environment = {"KERAS_BACKEND": "torch", **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}
        return "torch_ddp.py", [([*launcher, "--master-port", first.split(":")[1]], ["--batch-size", 2], environment)]
    if engine == "mirrored":
        return "tf_mirrored.py", [([], ["--batch-size", 4], {"KERAS_BACKEND": "tensorflow"})]
    configs = [{"cluster": {"worker": [first, second]}, "task": {"type": "worker", "index": rank}} for rank in range(2)]
    return "tf_multi_worker.py", [
        ([], ["--batch-size", 2], {"KERAS_BACKEND": "tensorflow", "TF_CONFIG": json.dumps(each)}) for each in configs
    ]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    kb.write_index(noisy(folder, SIZES).assign(label=np.arange(21) % 3), folder / "index.pkl")
    return folder / "index.pkl"


ONE_PROCESS = """
    import json, sys
    import numpy as np, keras_buckets as kb
    sys.path.insert(0, sys.argv[1])
    import job

    pixels = {"color_mode": "grayscale", "rescale": 1 / 255}
    ranks = [kb.BucketSequence(sys.argv[2], batch_size=2, rank=rank, world_size=2, **pixels) for rank in range(2)]
    model = job.make_model(3)
    for epoch in range(2):
        for seq in ranks:
            seq.set_epoch(epoch)
        for parts in zip(*ranks):
            model.train_on_batch(*map(np.concatenate, zip(*parts)))
    plain = kb.BucketSequence(sys.argv[2], **pixels)
    weights = [weight.tolist() for weight in model.get_weights()]
    print(json.dumps([weights, model.evaluate(plain, verbose=0), plain.predict(model).tolist()]))
"""


@pytest.fixture(scope="module")
def one_process(index):
    """For a backend, what one process gets from the same global batches. Each backend initialises in its own way."""
    results, program = {}, script(index.parent, ONE_PROCESS)

    def result(backend):
        if backend not in results:
            results[backend] = json.loads(python(program, EXAMPLES, index, KERAS_BACKEND=backend).stdout)
        return results[backend]

    return result


@pytest.mark.parametrize("engine", ["jax devices", "jax processes", "torchrun", "mirrored", "multi-worker"])
def test_an_engine_trains_as_one_process_does(tmp_path, index, one_process, engine):
    example, processes = launches(engine)
    probe = ROOT / "tests" / "feed" / "engine_probe.py"
    with open(tmp_path / "log", "w") as log:
        running = [
            subprocess.Popen(
                [sys.executable, *map(str, [*launcher, probe, EXAMPLES / example, index, *flags])],
                cwd=tmp_path,
                env={**os.environ, **environment},
                stdout=log,
                stderr=log,
            )
            for launcher, flags, environment in processes
        ]
    try:
        for process in running:
            assert process.wait(200) == 0, (tmp_path / "log").read_text()[-5000:]
    finally:
        for process in running:
            process.terminate()
    ranks = [json.loads(path.read_text()) for path in tmp_path.glob("rank_*.json")]
    several = engine not in ("jax devices", "mirrored")
    assert len(ranks) == 1 + several and (tmp_path / "model.weights.h5").exists()

    for epoch in range(2):
        steps = [{step: rows for at, step, rows in rank["given"] if at == epoch} for rank in ranks]
        assert sorted(row for each in steps for rows in each.values() for row in rows if row >= 0) == list(range(21))
    weights, scores, predictions = one_process(processes[0][2]["KERAS_BACKEND"])
    for rank in ranks:
        assert rank["weights"] == ranks[0]["weights"]
        for found, expected in zip(rank["weights"], weights, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)
        if engine == "multi-worker":
            assert "custom loop" in rank["evaluate"]
        else:
            np.testing.assert_allclose(rank["evaluate"], scores, atol=1e-5)
        if engine in ("jax processes", "multi-worker"):
            assert "predict in one process" in rank["predict"]
        else:
            np.testing.assert_allclose(rank["predict"], predictions, atol=1e-5)
        assert not several or "differ from rank 0" in rank["disagreement"]
        assert engine != "jax processes" or "auto_shard_dataset=False" in rank["auto_shard"]


def test_a_job_killed_in_its_third_epoch_ends_as_an_unbroken_one(tmp_path, index):
    program = script(
        tmp_path,
        """
        import os, signal, sys
        import keras, keras_buckets as kb
        sys.path.insert(0, sys.argv[1])
        import job

        class Kill(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                self.epoch = epoch
                print(epoch, flush=True)
            def on_train_batch_end(self, batch, logs=None):
                if sys.argv[3] == "kill" and (self.epoch, batch) == (2, 1):
                    os.kill(os.getpid(), signal.SIGKILL)

        seq = kb.BucketSequence(
            sys.argv[2], batch_size=4, color_mode="grayscale", rescale=1 / 255, workers=2, use_multiprocessing=True,
            transform=lambda image, rng: {"image": image // rng.integers(1, 5, dtype="uint8")},
        )
        model = job.make_model(3)
        callbacks = [keras.callbacks.BackupAndRestore("backup"), seq.epoch_callback(), Kill()]
        model.fit(seq, epochs=4, shuffle=False, verbose=0, callbacks=callbacks)
        print(b"".join(weight.tobytes() for weight in model.get_weights()).hex())
        """,
    )
    unbroken, killed, resumed = (
        python(program, EXAMPLES, index, how, cwd=tmp_path, check=how != "kill", KERAS_BACKEND="jax").stdout.split()
        for how in ("run", "kill", "run")
    )
    assert killed == ["0", "1", "2"] and resumed == unbroken[2:]
