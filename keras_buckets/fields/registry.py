"""The kinds of field. A new one is a module beside this one, and one entry here."""

from keras_buckets.fields import classes, companions, masks, numbers, objects, text
from keras_buckets.fields.base import Field

LABEL_MODES: dict[str, type[Field]] = {
    "int": classes.ClassNumbers,
    "categorical": classes.OneHot,
    "binary": classes.Binary,
    "multi": classes.MultiHot,
    "raw": numbers.Numbers,
    "text": text.Text,
    "boxes": objects.Boxes,
    "keypoints": objects.Keypoints,
    "segmentation": masks.Mask,
    "image": companions.Picture,
}
INPUT_MODES: dict[str, type[Field]] = {"column": numbers.InputColumn}
