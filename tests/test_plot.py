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


def test_a_grid_takes_paths(tmp_path):
    figure = kb.plot.image_grid(painted(tmp_path)["filename"][:2].tolist(), ["a", "b"])
    assert [axes.images[0].get_array().shape[:2] for axes in figure.axes] == [(8, 8), (8, 12)]


@pytest.mark.parametrize("options", [{}, {"bounding_box_format": "rel_yxyx", "data_format": "channels_first"}])
def test_boxes_are_drawn_where_they_lie(tmp_path, options):
    table = painted(tmp_path, [(8, 16)] * 2).assign(boxes=[[[2, 1, 6, 4]], []], label=[["$cat$"], []])
    figure = kb.plot.batch(sequence(table, label_mode="boxes", shuffle=False, **options))
    assert titles(figure) == ["", ""] and [len(axes.patches) for axes in figure.axes] == [1, 0]
    assert figure.axes[0].patches[0].get_bbox().extents.tolist() == [2, 1, 6, 4]
    assert figure.axes[0].texts[0].get_text() == "$cat$"


def test_points_masks_pairs_and_text_are_drawn(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2).assign(keypoints=[[[[2, 3, 2], [0, 0, 0]]], []], label=["a b", "b"])

    def drawn(mode, **options):
        return kb.plot.batch(kb.BucketLoader(table, label_mode=mode, shuffle=False, workers=0, **options))

    assert drawn("keypoints").axes[0].collections[0].get_offsets().tolist() == [[2, 3]]
    assert [axes.images[1].get_array().count() for axes in drawn("segmentation", y_col="filename").axes] == [0, 64]
    assert titles(drawn("image", y_col="filename")) == ["", "its target"] * 2
    assert (titles(drawn("text")), titles(drawn("multi", label_separator=" "))) == (["a b", "b"], ["a, b", "b"])


@pytest.mark.parametrize(
    ("mode", "labels", "outputs", "expected"),
    [
        ("int", list("aab"), [[0.4, 0.6], [0.1, 0.9], [0, 1]], ["b, 90% (is a)", "b, 60% (is a)"]),
        ("raw", [1.0, 2.0, 3.0], [[1.5], [2], [9]], ["9. (is 3.)", "1.5 (is 1.)"]),
        ("multi", [["a"], ["b"], []], [[0, 1], [0, 1], [1, 0]], ["b (is a)", "a (is none)"]),
        ("multi", ["a;b", "b", ""], [[0, 1], [0, 1], [0, 0]], ["b (is a, b)"]),
        ("multi", [[1, 0], [0, 1], [0, 0]], [[0, 1], [0, 1], [0, 0]], ["1 (is 0)"]),
        ("text", ["ab", "ab", "a"], np.eye(3)[[[1, 0], [0, 0], [1, 1]]], ["read:\ntrue: ab", "read: a\ntrue: ab"]),
    ],
)
def test_the_worst_mistakes_come_first(tmp_path, mode, labels, outputs, expected):
    seq = sequence(painted(tmp_path, [(8, 8)] * 3).assign(label=labels), label_mode=mode)
    figure = kb.plot.errors(seq, lambda x: np.array(outputs, float)[x[:, 0, 0, 0]], from_logits=False)
    assert titles(figure) == expected


@pytest.mark.parametrize(("bands", "shape"), [(2, (8, 6)), (6, (8, 6, 3))])
def test_the_first_of_many_bands_are_drawn(bands, shape):
    figure = kb.plot.batch(sequence([np.ones((8, 6, bands), np.float32)], label_mode=None))
    assert titles(figure) == [""] and figure.axes[0].images[0].get_array().shape == shape


def test_mistakes_in_a_table_of_predictions(tmp_path):
    table = painted(tmp_path, [(8, 8)] * 2).assign(predicted=[0, 0], confidence=0.5)
    assert titles(kb.plot.errors(table)) == ["0, 50% (is 1)"]
    assert kb.plot.errors(table.iloc[:1]).get_suptitle().startswith("No mistake")
