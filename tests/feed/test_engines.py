"""The examples in scripts/distributed, in real processes on loopback."""

import importlib.metadata
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, free_address, noisy, python, script

import keras_buckets as kb

EXAMPLES = ROOT / "scripts" / "distributed"
SIZES = [(8, 8)] * 11 + [(8, 12)] * 9 + [(12, 8)] * 1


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


def run_all(folder, commands):
    with open(folder / "log", "w") as log:
        running = [
            subprocess.Popen(
                [sys.executable, *map(str, command)],
                cwd=folder,
                env={**os.environ, **environment},
                stdout=log,
                stderr=log,
            )
            for command, environment in commands
        ]
    try:
        for process in running:
            assert process.wait(200) == 0, (folder / "log").read_text()[-5000:]
    finally:
        for process in running:
            process.terminate()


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
    run_all(
        tmp_path, [([*launcher, probe, EXAMPLES / example, index, *flags], env) for launcher, flags, env in processes]
    )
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
        callbacks = [keras.callbacks.BackupAndRestore("backup"), Kill()]
        model.fit(seq, epochs=4, verbose=0, callbacks=callbacks)
        print(b"".join(weight.tobytes() for weight in model.get_weights()).hex())
        """,
    )
    unbroken, killed, resumed = (
        python(program, EXAMPLES, index, how, cwd=tmp_path, check=how != "kill", KERAS_BACKEND="jax").stdout.split()
        for how in ("run", "kill", "run")
    )
    assert killed == ["0", "1", "2"] and resumed == unbroken[2:]


def test_return_mask_every_dtype_and_batch_norm_under_mirrored_strategy(tmp_path, index):
    program = """
        import sys, tensorflow as tf
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
        import keras, keras_buckets as kb

        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        for dtype in ("uint8", "uint16"):
            seq = kb.BucketSequence(sys.argv[1], batch_size=4, return_mask=True, max_shapes=2, dtype=dtype)
            with strategy.scope():
                inputs = [keras.Input((None, None, 3)), keras.Input((None, None, 1))]
                features = keras.layers.BatchNormalization()(inputs[0])
                pooled = kb.layers.MaskedGlobalAveragePooling2D()([features, inputs[1]])
                rates = keras.optimizers.schedules.CosineDecay(0.01, 9)
                model = keras.Model(inputs, keras.layers.Dense(3)(pooled))
                model.compile(keras.optimizers.Adam(rates), keras.losses.SparseCategoricalCrossentropy(True))
            print(model.fit(seq, verbose=0).history["loss"][0] > 0, seq[0][0][1].dtype, seq.predict(model).shape)
    """
    done = python(script(tmp_path, program), index, KERAS_BACKEND="tensorflow")
    assert done.stdout.splitlines() == ["True bool (21, 3)"] * 2


def test_the_processes_of_one_pytorch_replica_get_the_same_rows(tmp_path, index):
    program = """
        import sys, torch.distributed as distributed
        from torch.testing._internal.distributed.fake_pg import FakeStore
        import keras, keras_buckets as kb

        for rank in range(4):
            distributed.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
            mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"], [f"cpu:{n}" for n in range(4)])
            layouts = keras.distribution.LayoutMap(mesh)
            with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
                print(kb.BucketSequence(sys.argv[1], batch_size=2, shuffle=False).rows(0).tolist())
            distributed.destroy_process_group()
    """
    done = python(script(tmp_path, program), index, KERAS_BACKEND="torch")
    replicas = [kb.BucketLoader(index, batch_size=2, shuffle=False, rank=rank, world_size=2) for rank in (0, 0, 1, 1)]
    assert done.stdout.splitlines() == [str(loader.rows(0).tolist()) for loader in replicas]


@pytest.mark.parametrize("engine", ["jax devices", "jax processes", "torchrun"])
def test_a_loop_without_keras_trains_as_one_process_does(tmp_path, index, engine):
    _, processes = launches(engine)
    example = EXAMPLES / ("torch_loop.py" if engine == "torchrun" else "jax_loop.py")
    run_all(
        tmp_path, [([*launcher, example, index, *flags], environment) for launcher, flags, environment in processes]
    )
    python(example, index, "--batch-size", 4, "--out", "alone.npz", cwd=tmp_path)
    together, alone = np.load(tmp_path / "weights.npz"), np.load(tmp_path / "alone.npz")
    assert len(alone) == 4
    for name in alone:
        np.testing.assert_allclose(together[name], alone[name], atol=1e-5)


@pytest.mark.parametrize("step", ["standard", "own"])
def test_two_pytorch_ranks_end_with_one_model_or_are_refused(tmp_path, index, step):
    program = """
        import pathlib, sys, torch.distributed as distributed
        rank, step = int(sys.argv[2]), sys.argv[3]
        distributed.init_process_group("gloo", pathlib.Path("store").absolute().as_uri(), rank=rank, world_size=2)
        import keras, keras_buckets as kb

        class Alone(keras.Sequential):
            def train_step(self, data):
                self.zero_grad()
                self.compute_loss(y=data[1], y_pred=self(data[0], training=True)).backward()
                self.optimizer.apply([each.value.grad for each in self.trainable_weights], self.trainable_weights)
                return {}

        keras.utils.set_random_seed(0)
        layers = [keras.layers.BatchNormalization(), keras.layers.GlobalAveragePooling2D()]
        model = (Alone if step == "own" else keras.Sequential)([keras.Input((None, None, 3)), *layers])
        model.add(keras.layers.Dense(3, "softmax"))
        model.compile("sgd", "sparse_categorical_crossentropy")
        try:
            model.fit(kb.BucketSequence(sys.argv[1], batch_size=2, workers=0), shuffle=False, verbose=0)
            result = str([each.tolist() for each in model.get_weights()])
        except kb.InputError as error:
            result = str(error)
        pathlib.Path(f"{rank}.txt").write_text(result)
        distributed.barrier()
        distributed.destroy_process_group()
    """
    environment, path = launches("torchrun")[1][0][2], script(tmp_path, program)
    run_all(tmp_path, [([path, index, rank, step], environment) for rank in range(2)])
    first, second = ((tmp_path / f"{rank}.txt").read_text() for rank in range(2))
    joins = tuple(map(int, importlib.metadata.version("keras").split(".")[:2])) >= (3, 16)
    assert first == second
    assert ("model of its own" if step == "own" else "[[" if joins else "does not join PyTorch's ranks") in first
