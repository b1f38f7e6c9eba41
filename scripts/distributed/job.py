"""What the engine examples share: their arguments, their model and their sequence."""

import argparse

import keras

import keras_buckets as kb


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("index", help="an index with a column `label`")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8, help="for each process")
    parser.add_argument("--out", default="model.weights.h5", help="where the first process saves the weights")
    return parser


def make_sequence(options: argparse.Namespace) -> kb.BucketSequence:
    """Every process gives the same arguments. Its rank is found from the engine."""
    return kb.BucketSequence(
        options.index,
        batch_size=options.batch_size,
        color_mode="grayscale",
        rescale=1 / 255,
        max_shapes=4,
        pad_value=255,
    )


def make_model(classes: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    images = keras.Input((None, None, 1))
    features = keras.layers.Conv2D(8, 3, 2, activation="tanh")(images)
    model = keras.Model(images, keras.layers.Dense(classes, "softmax")(keras.layers.GlobalAveragePooling2D()(features)))
    model.compile(
        keras.optimizers.SGD(0.1),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        jit_compile=keras.backend.backend() == "jax",
    )
    return model
