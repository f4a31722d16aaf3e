"""A GAN. Two optimisers take turns, so it brings its own training and scoring: `fit`, `evaluate`.

The server averages the generator and the critic alike. The optimisers start afresh in each round;
scheduler.py shows how a client keeps them.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import fedloom

NOISE = 16


def fit(model, images, *_, epochs=2):
    generator, critic = model["generator"], model["critic"]
    for_generator = torch.optim.Adam(generator.parameters(), lr=0.002, betas=(0.5, 0.999))
    for_critic = torch.optim.Adam(critic.parameters(), lr=0.002, betas=(0.5, 0.999))
    device = next(model.parameters()).device
    for _ in range(epochs):
        for real in DataLoader(images, batch_size=32, shuffle=True):
            fake = generator(torch.randn(len(real), NOISE, device=device))
            # softplus(-x) is -log(sigmoid(x)): the non-saturating loss of Goodfellow et al. (2014).
            for_critic.zero_grad()
            (softplus(-critic(real.to(device))) + softplus(critic(fake.detach()))).mean().backward()
            for_critic.step()
            for_generator.zero_grad()
            softplus(-critic(fake)).mean().backward()
            for_generator.step()


@torch.no_grad()
def evaluate(model, images):
    """How far a real image is from the nearest of 1,000 generated ones, on average."""
    noise = torch.randn(1000, NOISE, generator=torch.Generator().manual_seed(0))
    fake = model["generator"](noise.to(next(model.parameters()).device)).cpu()
    return {"distance": torch.cdist(images, fake).min(1).values.mean()}


torch.manual_seed(0)
images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
train, test = images[torch.randperm(len(images))].split(1500)
generator = nn.Sequential(nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
model = nn.ModuleDict({"generator": generator, "critic": critic})
before = evaluate(model, test)["distance"]

# Without fedloom:
#     fit(model, train, epochs=30)
# With fedloom:
model = fedloom.simulate(model, train, test, fit=fit, evaluate=evaluate, clients=4, rounds=40).model

print(f"Distance: {evaluate(model, test)['distance']:.3f}, from {before:.3f} before training")
