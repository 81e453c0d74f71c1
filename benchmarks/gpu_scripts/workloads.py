"""Three models with synthetic data, each at a size for a GPU and at one for a quick run on a CPU."""

import argparse

import torch
from torch import nn
from torch.utils.data import TensorDataset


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

    model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], 10) if small else resnet.resnet50()
    batch_size, batches, side = (4, 4, 32) if small else (64, 16, 224)
    samples = batch_size * batches
    return model, TensorDataset(torch.randn(samples, 3, side, side), torch.randint(10, (samples,))), batch_size


def language_model(kind, small):
    words, width, depth, length = (128, 64, 1, 16) if small else (8192, 1024, 6 if kind is Transformer else 2, 256)
    batch_size, batches = (8, 8) if small else (32, 16)
    tokens = torch.randint(words, (batch_size * batches, length))
    return kind(words, width, depth, length), TensorDataset(tokens, tokens), batch_size


def from_command_line():
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=["resnet", "transformer", "lstm"])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--epochs", type=int, default=200)
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.workload == "resnet":
        return args, *resnet(args.small)
    return args, *language_model(Transformer if args.workload == "transformer" else Recurrent, args.small)
