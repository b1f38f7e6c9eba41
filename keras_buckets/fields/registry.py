"""The kinds of field. A new one is a module beside this one, and one entry here."""

from keras_buckets.fields import classes, instances, maps, masks, numbers, objects, raster, text
from keras_buckets.fields.base import Field, FieldSpec
from keras_buckets.options import Options

LABEL_MODES: dict[str, type[Field]] = {
    "int": classes.ClassNumbers,
    "categorical": classes.OneHot,
    "binary": classes.Binary,
    "multi": classes.MultiHot,
    "raw": numbers.Numbers,
    "text": text.Text,
    "boxes": objects.Boxes,
    "keypoints": objects.Keypoints,
    "instances": instances.Instances,
    "map": maps.Map,
    "segmentation": masks.Mask,
    "image": raster.Picture,
}
INPUT_MODES: dict[str, type[Field]] = {"column": numbers.InputColumn, "array": numbers.InputArray}
INPUT_MODES |= {mode: LABEL_MODES[mode] for mode in ("image", "map", "segmentation")}


def make_field(spec: FieldSpec, options: Options) -> Field:
    if (spec.mode, spec.column, spec.is_input) == ("segmentation", "outlines", False):
        return masks.DrawnMask(spec, options)
    return (INPUT_MODES if spec.is_input else LABEL_MODES)[spec.mode](spec, options)
