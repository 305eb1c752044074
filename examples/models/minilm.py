"""MiniLM encodes a padded batch of eight passages. Needs `transformers`."""

from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "A kernel that is four times as fast by itself may leave the model around it no faster at all. "


def get_model():
    return AutoModel.from_pretrained(NAME)


def get_inputs():
    passages = [SENTENCE * (1 + k % 4) for k in range(8)]
    return AutoTokenizer.from_pretrained(NAME)(passages, padding=True, return_tensors="pt")
