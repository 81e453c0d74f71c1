"""A language model in one loop of steps. It evaluates and saves later than a scout gets."""

import torch
from torch import nn

torch.manual_seed(0)
text = torch.randint(0, 500, (100_000,))
model = nn.Sequential(nn.Embedding(500, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 500))
optimizer = torch.optim.AdamW(model.parameters())


def batch_loss():
    rows = text[torch.randint(0, len(text) - 65, (8, 1)) + torch.arange(65)]
    return nn.functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def evaluate():
    return sum(batch_loss().item() for _ in range(250)) / 250


for step in range(1, 601):
    optimizer.zero_grad()
    batch_loss().backward()
    optimizer.step()
    if step % 200 == 0:
        print(step, evaluate())
    if step % 300 == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
