"""ResNet-18 with timm's ImageNet weights. It is written out here, so that the benchmark needs no torchvision."""

from collections import OrderedDict

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        narrowing = nn.Conv2d(before, after, 1, 2, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Identity() if before == after else nn.Sequential(*narrowing)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class Normalise(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
        return (x / 255 - mean) / std


def resnet18(classes: int, *, pretrained: bool) -> nn.Sequential:
    """It takes pixels from 0 to 255, and has a new head."""
    parts = OrderedDict(normalise=Normalise(), conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64))
    parts.update(relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for number, width in enumerate((64, 128, 256, 512), 1):
        parts[f"layer{number}"] = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
    net = nn.Sequential(parts)
    if pretrained:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        net.load_state_dict({name: value for name, value in weights.items() if not name.startswith("fc.")})
    for name, part in (("mean", nn.AdaptiveAvgPool2d(1)), ("flat", nn.Flatten()), ("fc", nn.Linear(512, classes))):
        net.add_module(name, part)
    return net
