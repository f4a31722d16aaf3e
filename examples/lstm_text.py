"""An LSTM reads sentences of different lengths, which `collate` pads into a batch."""

import random

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import fedloom

FILLERS = ["the", "film", "was", "plot", "quite", "and", "we", "found", "it"]
WORDS = ["<pad>", "bad", "good", "not", *FILLERS]


def review():
    """A sentence, and 1 if it praises. No word tells that alone, as "not" turns the next round."""
    good, negated = random.randrange(2), random.randrange(2)
    before, after = (random.choices(FILLERS, k=random.randrange(5)) for _ in range(2))
    return " ".join([*before, *["not"] * negated, ["bad", "good"][good], *after]), good ^ negated


def collate(reviews):
    """The last part of a batch is its target, and the others are the model's arguments."""
    sentences, labels = zip(*reviews, strict=True)
    tokens = [torch.tensor([WORDS.index(word) for word in each.split()]) for each in sentences]
    lengths = torch.tensor([len(each) for each in tokens])
    return pad_sequence(tokens, batch_first=True), lengths, torch.tensor(labels)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), 16, padding_idx=0)
        self.lstm = nn.LSTM(16, 32)
        self.head = nn.Linear(32, 2)

    def forward(self, tokens, lengths):
        vectors = self.embedding(tokens)
        words = pack_padded_sequence(vectors, lengths.cpu(), batch_first=True, enforce_sorted=False)
        _, (last, _) = self.lstm(words)
        return self.head(last[0])


random.seed(0)
torch.manual_seed(0)
train, test = [review() for _ in range(1000)], [review() for _ in range(200)]
model = Reader()

# Without fedloom:
#     optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
#     loader = torch.utils.data.DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate)
#     for _ in range(8):
#         for tokens, lengths, labels in loader:
#             optimizer.zero_grad()
#             nn.functional.cross_entropy(model(tokens, lengths), labels).backward()
#             optimizer.step()
# With fedloom:
model = fedloom.simulate(
    model, train, test, collate=collate, clients=4, alpha=10, batch_size=16, lr=0.1, rounds=25
).model

tokens, lengths, labels = collate(test)
print(f"Accuracy: {(model(tokens, lengths).argmax(1) == labels).float().mean():.3f}")
