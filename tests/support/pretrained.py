"""Pretrained models for tests: tiny made-up ones in folders, and real ones from the Hub's cache."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from . import lacking
from .tables import save

WORDS = ["card", "lost", "rate", "euro", "my", "the", "is", "what"]


def need(name):
    """Tests reach no network. `make models` has fetched it."""
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str):
        lacking(f"{name} is not in the Hub's cache: run `make models`")
    return name


def tiny_bert(folder):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)
    return folder


def tiny_timm(folder):
    """A ResNet for 32 pixels, whose BatchNorms have statistics of their own."""
    timm = pytest.importorskip("timm")
    import safetensors.torch

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False)
    for _ in range(20):
        model(torch.randn(8, 3, 32, 32))
    folder.mkdir()
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def questions(path, rows=40, seed=0):
    rng, topics = np.random.RandomState(seed), {"Cards": WORDS[:2], "Rates": WORDS[2:4]}
    labels = [[*topics][n % 2] for n in range(rows)]
    texts = [" ".join([*rng.choice(WORDS[4:], rng.randint(4)), *topics[name]]) for name in labels]
    return save(path, {"id": range(rows), "question": texts, "topic": labels})


def pictures(folder, each=15, seed=0):
    rng = np.random.RandomState(seed)
    for colour, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        for n in range(each):
            pixels = rng.randint(100, size=(40, 40, 3)) + 150 * np.eye(3)[colour]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{n}.png")
    return folder
