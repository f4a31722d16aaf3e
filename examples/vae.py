"""A variational autoencoder. Its loss needs more than outputs and targets: `training_step`."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import fedloom


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2 * 8))
        self.decoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())

    def forward(self, images):
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp() if self.training else mean
        return self.decoder(code), mean, log_variance


def step(model, images):
    """The negative evidence lower bound (Kingma and Welling, 2014), for one image."""
    rebuilt, mean, log_variance = model(images)
    error = functional.binary_cross_entropy(rebuilt, images, reduction="none").sum(1).mean()
    divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
    return {"loss": error + divergence, "divergence": divergence}


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.005)


torch.manual_seed(0)
images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
train, test = images[torch.randperm(len(images))].split(1500)
model = VAE()

# Without fedloom:
#     optimizer = adam(model.parameters())
#     for _ in range(15):
#         for batch in torch.utils.data.DataLoader(train, batch_size=16, shuffle=True):
#             optimizer.zero_grad()
#             step(model, batch)["loss"].backward()
#             optimizer.step()
# With fedloom:
model = fedloom.simulate(
    model, train, test, training_step=step, optimizer=adam, clients=4, batch_size=16, rounds=30
).model

rebuilt, _, _ = model.eval()(test)
# Answering every image with the mean image would explain none of it.
print(f"Variance explained: {1 - (rebuilt - test).square().mean() / test.var(0).mean():.3f}")
