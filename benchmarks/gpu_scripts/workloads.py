"""Three models with synthetic data, each at a size for a GPU and at one for a quick run on a CPU."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset


class SlowToRead(TensorDataset):
    """Leaves the small models waiting for data, so that a run on a CPU has a patch to prove and to apply."""

    def __getitem__(self, index):
        time.sleep(0.006)
        return super().__getitem__(index)


class Transformer(nn.Module):
    def __init__(self, words, width, depth, length):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth)
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens) + self.positions)).flatten(0, 1)


class Recurrent(nn.Module):
    def __init__(self, words, width, depth, length):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, depth, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0]).flatten(0, 1)


def resnet(small):
    from torchvision.models import resnet

    model = (
        nn.Sequential(resnet.BasicBlock(3, 3), nn.Flatten(), nn.Linear(3 * 32 * 32, 10)) if small else resnet.resnet50()
    )
    batch_size, batches, side = (8, 8, 32) if small else (64, 16, 224)
    samples = batch_size * batches
    return model, (torch.randn(samples, 3, side, side), torch.randint(10, (samples,))), batch_size


def language_model(kind, small):
    words, width, depth, length = (128, 64, 1, 16) if small else (8192, 1024, 6 if kind is Transformer else 2, 256)
    batch_size, batches = (8, 8) if small else (32, 16)
    tokens = torch.randint(words, (batch_size * batches, length))
    return kind(words, width, depth, length), (tokens, tokens), batch_size


def from_command_line():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=["resnet", "transformer", "lstm"])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--epochs", type=int, default=200)
    args = parser.parse_args()
    torch.manual_seed(0)
    kind = {"transformer": Transformer, "lstm": Recurrent}.get(args.workload)
    model, tensors, batch_size = language_model(kind, args.small) if kind else resnet(args.small)
    return args, model, (SlowToRead if args.small else TensorDataset)(*tensors), batch_size
