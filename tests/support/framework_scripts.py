"""A small job for each of Lightning, the Hugging Face Trainer and Accelerate."""

SLOW_DATA = """
    import time
    import torch

    class Slow(torch.utils.data.Dataset):
        def __init__(self, count):
            self.x = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            time.sleep(0.005)
            return {"x": self.x[index], "labels": self.x[index].sum(0, keepdim=True) + 5}

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

        def forward(self, x, labels):
            out = self.body(x)
            return {"loss": torch.nn.functional.mse_loss(out, labels), "out": out}
"""
LIGHTNING = """
    import {package} as pl
    import torch
    from parts import Net, Slow
    from torch.utils.data import DataLoader

    class Data(pl.LightningDataModule):
        def __init__(self, workers):
            super().__init__()
            self.workers = workers

        def setup(self, stage):
            self.train_set, self.val_set = Slow({count}), Slow(8)

        def train_dataloader(self):
            return DataLoader(self.train_set, batch_size=4, shuffle=True, num_workers=self.workers)

        def val_dataloader(self):
            return DataLoader(self.val_set, batch_size=4, num_workers=self.workers)

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            return self.net(batch["x"], batch["labels"])["loss"]

        def validation_step(self, batch, index):
            self.log("val", self.net(batch["x"], batch["labels"])["loss"], batch_size=4)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    if __name__ == "__main__":
        best = pl.callbacks.ModelCheckpoint({saving})
        trainer = pl.Trainer({options}, accelerator="cpu", callbacks=[best], logger=False, enable_progress_bar=False)
        trainer.fit(Task(), Data(workers=0))
        Task.load_from_checkpoint(best.best_model_path)
"""
TRAINER = """
    from dataclasses import dataclass
    from parts import Net, Slow
    from transformers import HfArgumentParser, Seq2SeqTrainingArguments, Trainer

    @dataclass
    class Arguments(Seq2SeqTrainingArguments):
        def __post_init__(self):
            self.use_cpu = self.disable_tqdm = True
            super().__post_init__()

    if __name__ == "__main__":
        args = {arguments}
        trainer = Trainer(Net(), args, train_dataset=Slow({count}), eval_dataset=Slow(8))
        trainer.train()
        assert trainer.evaluate()["eval_loss"] > 0
"""
ACCELERATE = """
    import torch
    from accelerate import Accelerator
    from parts import Net, Slow
    from torch.utils.data import DataLoader

    def main():
        accelerator = Accelerator(gradient_accumulation_steps=2)
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader(Slow(32), batch_size=4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for epoch in range(3):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch["x"], batch["labels"])["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
        accelerator.save_state("saved")

    if __name__ == "__main__":
        main()
"""
