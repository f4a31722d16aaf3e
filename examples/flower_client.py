"""A client with the three methods of Flower's NumPyClient, around a scikit-learn model.

python examples/flower_client.py                 simulates three sites
python examples/flower_client.py serve [PORT]    is their server
python examples/flower_client.py north [PORT]    is one of north, east and south
"""

import sys

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from torch import nn

import fedloom


class DigitsClient:
    """As it was written for Flower, less its base class."""

    def __init__(self, data):
        self.x, self.y = data
        self.model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.05, random_state=0)
        self.model.classes_ = np.arange(10)
        self.model.coef_, self.model.intercept_ = np.zeros((10, 64)), np.zeros(10)

    def get_parameters(self, config):
        return [self.model.coef_, self.model.intercept_]

    def fit(self, parameters, config):
        self.model.coef_, self.model.intercept_ = parameters
        self.model.partial_fit(self.x, self.y)
        return self.get_parameters({}), len(self.x), {"accuracy": self.model.score(self.x, self.y)}

    def evaluate(self, parameters, config):
        self.model.coef_, self.model.intercept_ = parameters
        loss = log_loss(self.y, self.model.predict_proba(self.x), labels=self.model.classes_)
        return loss, len(self.x), {"accuracy": self.model.score(self.x, self.y)}


# The adapter. fedloom's model only carries the client's arrays, and is never called.


def as_model(arrays):
    return nn.ParameterList(torch.tensor(array) for array in arrays)


def as_arrays(model):
    return [parameter.detach().cpu().numpy().copy() for parameter in model]


def fit(model, data, local):
    arrays, _, metrics = DigitsClient(data).fit(as_arrays(model), {"server_round": local.round})
    model.load_state_dict(as_model(arrays).state_dict())
    return metrics


def evaluate(model, data):
    loss, _, metrics = DigitsClient(data).evaluate(as_arrays(model), {})
    return {"loss": loss, **metrics}


pixels, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(pixels / 16, labels, random_state=0)
sites = {name: (x[n::3], y[n::3]) for n, name in enumerate(["north", "east", "south"])}
test = test_x, test_y
model = as_model(DigitsClient(test).get_parameters({}))

role = sys.argv[1] if len(sys.argv) > 1 else "simulate"
port = int(sys.argv[2]) if len(sys.argv) > 2 else 50051
own, run = {"fit": fit, "evaluate": evaluate}, {"clients": 3, "fraction": 1, "rounds": 10}
if role == "simulate":
    result = fedloom.simulate(model, sites, test, **own, **run)
elif role == "serve":
    result = fedloom.serve(model, test, port=port, wait_for_all=True, **own, **run)
else:
    result = fedloom.join(f"127.0.0.1:{port}", model, sites[role], **own)

print(f"Accuracy: {evaluate(result.model, test)['accuracy']:.3f}")
