"""One client for one round is ordinary training: it equals a plain loop, whatever the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.data import DataLoader

import fedloom

SAMPLES, BATCH, CLASSES = 12, 4, 3
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01}
# The server's sum is fixed point at 2^-24, which is 6e-8. A fused step may round differently too.
CLOSE = {"atol": 3e-7, "rtol": 1e-6}


def labelled(draw):
    return [(draw(), n % CLASSES) for n in range(SAMPLES)]


def vectors(*shape):
    return partial(labelled, partial(torch.randn, *shape))


FLAT = vectors(6)


def tokens():
    return labelled(partial(torch.randint, 20, (5,)))


def cross_entropy(model, batch):
    *inputs, targets = batch
    return functional.cross_entropy(model(*inputs), targets)


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    data: Callable[[], list[Any]] = FLAT
    plain_loss: Callable[..., torch.Tensor] = cross_entropy  # for the plain loop only
    loss: Callable[..., torch.Tensor] | None = None
    collate: Callable[..., Any] | None = None
    as_function: bool = False
    weight_decay: float = SGD["weight_decay"]


def mlp(first=lambda layer: layer, middle=nn.Tanh):
    return nn.Sequential(first(nn.Linear(6, 8)), middle(), nn.Linear(8, CLASSES))


def vision(name, **options):
    from torchvision.models import get_model

    return without_dropout(get_model(name, num_classes=CLASSES, **options))


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    return model


def with_auxiliary_heads(outputs, targets):
    if isinstance(outputs, torch.Tensor):  # in evaluation mode
        return functional.cross_entropy(outputs, targets)
    main, *others = (functional.cross_entropy(scores, targets) for scores in outputs)
    return main + 0.3 * sum(others)


def masks():
    return [(torch.randn(3, 32, 32), torch.randint(CLASSES, (32, 32))) for _ in range(SAMPLES)]


def of_pixels(outputs, targets):
    return functional.cross_entropy(outputs["out"], targets)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, 2, bidirectional=True), nn.Linear(8, CLASSES)

    def forward(self, packed):
        return self.head(self.lstm(packed)[1][0].sum(0))


def ragged():
    return labelled(lambda: torch.randn(int(torch.randint(2, 9, ())), 6))


def pack(items):
    sequences, labels = zip(*items, strict=True)
    return rnn.pack_sequence(sequences, enforce_sorted=False), torch.tensor(labels)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    return nn.Sequential(nn.Embedding(20, 8), encoder, nn.Flatten(), nn.Linear(40, CLASSES))


def sparse():
    return nn.Sequential(nn.EmbeddingBag(20, 8, sparse=True), nn.Linear(8, CLASSES))


def lazy():
    layers = nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(CLASSES)
    model = nn.Sequential(*layers)
    # Their weights are drawn in the first pass, which must draw alike in both loops.
    model.register_forward_pre_hook(lambda *_: seeded(lambda: None))
    return model


def tied():
    model = nn.Sequential(nn.EmbeddingBag(20, 8), nn.Tanh(), nn.Linear(8, 20))
    model[2].weight = model[0].weight
    return model


def sharing_memory():
    """Two parameters, and so two momenta, over the same numbers."""
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, CLASSES))
    model[2].weight = nn.Parameter(model[0].weight.data)
    return model


def column_slice():
    model = mlp()
    model[0].weight = nn.Parameter(torch.randn(8, 10)[:, 2:8])
    return model


def frozen_batch_norm():
    model = mlp(middle=partial(nn.BatchNorm1d, 8))
    model[1].running_mean.normal_()
    model[1].eval()
    return model


def frozen_layer():
    return mlp(lambda layer: layer.requires_grad_(False))


def observed():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), mlp(middle=nn.ReLU), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, features, scale, labels):
        logits = self.layers(features) * scale[:, None]
        return {"loss": functional.multi_margin_loss(logits, labels), "logits": logits}


def rows():
    return [{"features": x, "scale": 1 + torch.rand(()), "labels": y} for x, y in FLAT()]


def hooked():
    """The hook holds the model. In a careless copy it would go on reading the original."""
    model = mlp()
    model.gain = nn.Parameter(torch.ones(8))
    model[0].register_forward_hook(lambda module, inputs, output: output * model.gain)
    return model


def through(loss):
    return {"loss": loss, "plain_loss": lambda model, batch: loss(model(batch[0]), batch[1])}


LIGHT = {
    "packed LSTM": Case(Packed, ragged, collate=pack),
    "transformer": Case(transformer, tokens),
    "sparse embedding": Case(sparse, tokens, weight_decay=0),  # PyTorch cannot decay it.
    "BatchNorm": Case(partial(mlp, middle=partial(nn.BatchNorm1d, 8))),
    "BatchNorm in eval()": Case(frozen_batch_norm),
    "frozen layer": Case(frozen_layer),
    "weight norm": Case(partial(mlp, parametrizations.weight_norm)),
    "old weight norm": Case(partial(mlp, nn.utils.weight_norm)),
    "spectral norm": Case(partial(mlp, parametrizations.spectral_norm)),
    "old spectral norm": Case(partial(mlp, nn.utils.spectral_norm)),
    "pruning": Case(partial(mlp, partial(prune.l1_unstructured, name="weight", amount=0.5))),
    "lazy layers": Case(lazy, vectors(2, 6)),
    "lazy layers, by a function": Case(lazy, vectors(2, 6), as_function=True),
    "tied weights": Case(tied, tokens),
    "shared memory": Case(sharing_memory),
    "column slice": Case(column_slice, as_function=True),
    "QAT observers": Case(observed),
    "TorchScript": Case(lambda: torch.jit.script(mlp())),
    "TorchScript, by a function": Case(lambda: torch.jit.script(mlp()), as_function=True),
    "own loss": Case(OwnLoss, rows, lambda model, batch: model(**batch)["loss"]),
    "hook closure": Case(hooked),
    "squeezenet": Case(partial(vision, "squeezenet1_1"), vectors(3, 32, 32)),
}
HEAVY = {
    "resnet18": Case(partial(vision, "resnet18"), vectors(3, 32, 32)),
    "mobilenet": Case(partial(vision, "mobilenet_v3_small"), vectors(3, 32, 32)),
    "googlenet": Case(
        partial(vision, "googlenet", init_weights=False),
        vectors(3, 32, 32),
        **through(with_auxiliary_heads),
    ),
    "lraspp": Case(
        partial(vision, "lraspp_mobilenet_v3_large", weights_backbone=None),
        masks,
        **through(of_pixels),
    ),
}


def marked(name):
    return pytest.param(name, marks=[pytest.mark.slow] if name in HEAVY else [])


def seeded(make):
    torch.manual_seed(0)
    return make()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore:nobody scores the model", "ignore:Please use quant_min")
@pytest.mark.parametrize("name", [marked(name) for name in LIGHT | HEAVY])
def test_one_client_for_one_round_equals_a_plain_loop(name, tmp_path):
    case = (LIGHT | HEAVY)[name]
    data, settings = seeded(case.data), SGD | {"weight_decay": case.weight_decay}
    build = partial(seeded, case.build)
    first = []

    model = build()
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    for batch in DataLoader(data, BATCH, collate_fn=case.collate):
        optimizer.zero_grad()
        case.plain_loss(model, batch).backward()
        first = first or [parameter.detach().clone() for parameter in model.parameters()]
        optimizer.step()

    result = fedloom.simulate(
        build if case.as_function else build(),
        [data],
        loss=case.loss,
        collate=case.collate,
        **settings,
        clients=1,
        rounds=1,
        batch_size=BATCH,
        shuffle=False,
        holdout=0,
        workers=1,
        device="cpu",
        report=False,
        verbose=False,
        out=tmp_path,
    )

    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), **CLOSE)
    pairs = zip(result.model.parameters(), first, strict=True)
    assert max((after - before).abs().max() for after, before in pairs) > 1000 * CLOSE["atol"]
