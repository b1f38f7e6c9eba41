"""The field for each `label_mode`. A new kind of target is one module beside this one, and one line here."""

from keras_buckets.fields.base import Field
from keras_buckets.fields.classes import Binary, ClassNumbers, OneHot
from keras_buckets.fields.masks import Masks
from keras_buckets.fields.multi import MultiHot
from keras_buckets.fields.numbers import Numbers
from keras_buckets.fields.objects import Boxes
from keras_buckets.fields.pairs import Pairs
from keras_buckets.fields.points import Keypoints
from keras_buckets.fields.text import Text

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
