"""A training loop as it is usually first written. This is what the advisor is given."""

import time

import torch
import workloads
from torch import nn
from torch.utils.data import DataLoader

args, model, dataset, batch_size = workloads.from_command_line()
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = model.to(device)
loader = DataLoader(dataset, batch_size=batch_size, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
criterion = nn.CrossEntropyLoss()

for epoch in range(args.epochs):
    started, total = time.perf_counter(), 0.0
    for inputs, targets in loader:
        inputs, targets = inputs.to(device), targets.to(device)
        optimizer.zero_grad()
        logits = model(inputs)
        loss = criterion(logits, targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch} loss {total / len(loader):.4f}")
    print(f"seconds {time.perf_counter() - started}")
