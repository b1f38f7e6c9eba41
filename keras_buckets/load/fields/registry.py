"""The field for each `label_mode`. A new kind of target is one module beside this one, and one line here."""

from keras_buckets.load.fields.base import Field
from keras_buckets.load.fields.boxes import Boxes
from keras_buckets.load.fields.classes import Binary, ClassNumbers, OneHot
from keras_buckets.load.fields.masks import Masks
from keras_buckets.load.fields.multi import MultiHot
from keras_buckets.load.fields.numbers import Numbers
from keras_buckets.load.fields.pairs import Pairs
from keras_buckets.load.fields.points import Keypoints
from keras_buckets.load.fields.text import Text

LABEL_MODES: dict[str, type[Field]] = {
    "int": ClassNumbers,
    "categorical": OneHot,
    "binary": Binary,
    "multi": MultiHot,
    "raw": Numbers,
    "text": Text,
    "boxes": Boxes,
    "keypoints": Keypoints,
    "segmentation": Masks,
    "image": Pairs,
}
