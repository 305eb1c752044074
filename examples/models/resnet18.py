"""ResNet-18 classifies a batch of eight images. Needs `transformers`."""

import torch
from transformers import AutoModelForImageClassification


def get_model():
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")


def get_inputs():
    return [torch.randn(8, 3, 224, 224)]
