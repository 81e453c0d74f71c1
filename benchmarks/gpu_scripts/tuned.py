"""The reference: the same training with the usual GPU tuning, short of `torch.compile`."""

import time

import torch
import workloads
from torch import nn
from torch.utils.data import DataLoader

args, model, dataset, batch_size = workloads.from_command_line()
on_gpu = torch.cuda.is_available()
device = torch.device("cuda" if on_gpu else "cpu")
torch.backends.cudnn.benchmark = True
torch.backends.cuda.matmul.allow_tf32 = True
needs_fp16 = on_gpu and (args.workload == "lstm" or torch.cuda.get_device_capability() < (8, 0))
half = torch.float16 if needs_fp16 else torch.bfloat16

model = model.to(device, memory_format=torch.channels_last)
workers = 4 if args.small or args.workload == "resnet" else 0
loader = DataLoader(
    dataset, batch_size=batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0, pin_memory=on_gpu
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
scaler = torch.amp.GradScaler("cuda", enabled=needs_fp16)
criterion = nn.CrossEntropyLoss()

for epoch in range(args.epochs):
    started, total = time.perf_counter(), torch.zeros((), device=device)
    for inputs, targets in loader:
        inputs, targets = inputs.to(device, non_blocking=True), targets.to(device, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype=half, enabled=on_gpu):
            loss = criterion(model(inputs), targets.flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        total += loss.detach()
    print(f"epoch {epoch} loss {total.item() / len(loader):.4f}")
    print(f"seconds {time.perf_counter() - started}")
