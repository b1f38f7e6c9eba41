"""Tiny models of transformers, built from a config, and images with objects for them."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

import keras_buckets as kb


def classifier(classes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=classes, initializer_range=0.5, **sizes)
    return transformers.ViTForImageClassification(config)


def detector():
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    parts = {"layers": 1, "ffn_dim": 8, "attention_heads": 1}
    sizes = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in parts.items()}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=8, num_queries=3, num_labels=2, dropout=0.0, **sizes
    )
    return transformers.DetrForObjectDetection(config)


def objects(folder, count=5):
    """An index of images that each show one white box, and its COCO file, whose ids are out of order."""
    images, annotations = [], []
    for row in range(count):
        pixels, (left, top, width, height) = np.zeros((40 + 4 * row, 60 - 6 * row, 3), np.uint8), (4 + row, 8, 20, 24)
        pixels[top : top + height, left : left + width] = 255
        Image.fromarray(pixels).save(folder / f"{row:03}.png")
        images.append(
            {"id": 90 - 7 * row, "file_name": f"{row:03}.png", "height": len(pixels), "width": pixels.shape[1]}
        )
        outline = [left, top, left + width, top, left + width, top + height, left, top + height]
        ids = {"id": row + 1, "image_id": images[-1]["id"], "category_id": (7, 3)[row % 2], "iscrowd": 0}
        annotations.append(
            ids | {"bbox": [left, top, width, height], "area": width * height, "segmentation": [outline]}
        )
    categories = [{"id": 7, "name": "cat"}, {"id": 3, "name": "dog"}]
    (file := folder / "coco.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return kb.build_index(folder, annotations=file), file
