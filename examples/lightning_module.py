"""A LightningModule, which each client trains with its own Trainer: `fit`. It needs `lightning`."""

import logging
import warnings

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import fedloom


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def fit(model, data, *_, epochs=1):
    # Here and not at the top, which a worker process does not run.
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    # A new Trainer each time: one that has reached max_epochs would train no further.
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(data, batch_size=16, shuffle=True))
    return trainer.callback_metrics


torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.data, dtype=torch.float32) / 16
train, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
model = Classifier()

# Without fedloom:
#     fit(model, train, epochs=5)
# With fedloom:
own = {"fit": fit, "loss": nn.functional.cross_entropy}  # The loss is for the scores.
model = fedloom.simulate(model, train, test, **own, clients=4, fraction=1, rounds=10).model

images, labels = test[:]
print(f"Accuracy: {(model(images).argmax(1) == labels).float().mean():.3f}")
