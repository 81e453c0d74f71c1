"""A Lightning job that validates four times in each epoch."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 4))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loader(batches):
    return DataLoader(TensorDataset(torch.randn(64 * batches, 512), torch.randint(0, 4, (64 * batches,))), 64)


trainer = lightning.Trainer(max_epochs=2, val_check_interval=0.25, logger=False, enable_progress_bar=False)
trainer.fit(Classifier(), loader(480), loader(200))
