import numpy as np
import pytest
from helpers import noise, painted, sequence

import keras_buckets as kb


def titles(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return [axes.get_title() for axes in figure.axes]


def test_sizes(tmp_path):
    table = painted(tmp_path)
    figure = kb.plot.sizes(table, max_shapes=1)
    assert (
        titles(figure)
        == titles(kb.plot.sizes(sequence(table, max_shapes=1)))
        == ["11 images in 3 sizes; 1 shape, 83.3% padding"]
    )
    assert [dots.get_offsets().tolist() for dots in figure.axes[0].collections] == [
        [[12, 12]],
        [[8, 8], [12, 8], [8, 12]],
    ]


def test_a_grid_is_green_or_red_and_its_text_stays_text():
    figure = kb.plot.image_grid(noise(2, 8, 8, 3), [0, 1], np.array([[0.9, 0.1]] * 2), class_names=["$\\a$", "dog"])
    assert titles(figure) == ["$\\a$", "$\\a$ (is dog)"]
    assert [axes.title.get_color() for axes in figure.axes] == ["green", "red"]
    with pytest.raises(kb.InputError, match="2 images but 1 labels"):
        kb.plot.image_grid(noise(2, 8, 8), [0])


def test_a_batch_does_not_count_as_read(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2).assign(label=["a", "b"])
    seq = sequence(table, label_mode="categorical", batch_size=3, remainder="fill", shuffle=False, return_mask=True)
    assert titles(kb.plot.batch(seq)) == ["a", "b", "a (weight 0)"] and seq.state_dict()["batch"] == 0


def test_augmentations_differ(tmp_path):
    path = painted(tmp_path)["filename"][0]
    figure = kb.plot.augmentations(path, lambda image, rng: {"image": rng.normal(size=image.shape)}, count=3)
    assert titles(figure)[0] == "original" and len({axes.images[0].get_array().tobytes() for axes in figure.axes}) == 4
