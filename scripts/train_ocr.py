"""Learn to read text lines with CTC, at one height and their own widths.

    python scripts/train_ocr.py [--lines DIR]

DIR holds labels.csv, with the columns filename and text. Without it, lines are rendered. A fifth is held out.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import keras
import rendered
from keras import layers

import keras_buckets as kb

HEIGHT, STRIDE = 32, 4


def build_model(classes: int) -> keras.Model:
    """Scores for every fourth column. Layer normalisation does not mind that a batch holds lines of one width."""
    lines = keras.Input((HEIGHT, None, 1))
    x = layers.Rescaling(-1 / 255, 1)(lines)
    for filters, kernel, strides in ((24, 5, 2), (48, 3, 2), (64, 3, (2, 1))):
        x = layers.Conv2D(filters, kernel, strides, "same", activation="relu")(x)
    x = keras.ops.squeeze(layers.Conv2D(160, (HEIGHT // 8, 1))(x), 1)
    for _ in range(2):
        x = x + layers.Conv1D(160, 3, padding="same", activation="relu")(layers.LayerNormalization()(x))
    return keras.Model(lines, layers.Dense(classes)(layers.LayerNormalization()(x)))


def ctc(codes: Any, logits: Any) -> Any:
    """`keras.losses.CTC`. TensorFlow computes it ten times as fast on a CPU if the codes come as a sparse tensor."""
    if keras.backend.backend() != "tensorflow":
        return keras.losses.ctc(codes, logits)
    import tensorflow as tf

    sparse, steps = tf.sparse.from_dense(tf.cast(codes, "int32")), tf.fill(tf.shape(logits)[:1], tf.shape(logits)[1])
    return tf.nn.ctc_loss(sparse, logits, None, steps, logits_time_major=False, blank_index=0)


def edit_distance(one: str, other: str) -> int:
    costs = list(range(len(other) + 1))
    for row, letter in enumerate(one, 1):
        above, costs = costs, [row]
        for column, wanted in enumerate(other):
            costs.append(min(above[column] + (letter != wanted), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1]


def main(folder: Path, epochs: int) -> None:
    table = kb.build_index(folder / "labels.csv", text_cols=["text"])
    training, test = kb.split_index(table, test_size=0.2)
    seq = kb.BucketSequence(
        training,
        label_mode="text",
        text_stride=STRIDE,
        height=HEIGHT,
        max_shapes=8,
        multiple_of=STRIDE,
        align="top_left",
        pad_value=255,
        color_mode="grayscale",
        batch_size=16,
        cache="1GB",
    )
    keras.utils.set_random_seed(0)
    model = build_model(len(seq.class_names))
    rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * len(seq))
    model.compile(keras.optimizers.Adam(rate, global_clipnorm=5), ctc, jit_compile=keras.backend.backend() == "jax")
    model.fit(seq, epochs=epochs, verbose=2)

    read = seq.like(test).predict_table(model)
    letters = read["text"].str.len().sum()
    wrong = sum(map(edit_distance, read["predicted"], read["text"])) / letters
    blind = min(sum(edit_distance(guess, text) for text in read["text"]) for guess in training["text"][:20]) / letters
    print(read[["text", "predicted"]].head().to_string(index=False))
    print(f"padding {seq.summary().padding:.1%}")
    print(f"character error rate {wrong:.1%}; always giving one text scores {blind:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lines", type=Path, help="a folder of line images with labels.csv")
    parser.add_argument("--count", type=int, default=1000, help="lines to render if none are given (1000)")
    parser.add_argument("--epochs", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.lines or rendered.text_lines(Path(scratch), arguments.count), arguments.epochs)
