"""ResNet-18 classifies a batch of eight images. Needs `timm`."""

import timm
import torch


def get_model():
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def get_inputs():
    return [torch.randn(8, 3, 224, 224)]
