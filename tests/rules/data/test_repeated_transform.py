import random
import struct

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import datasets, transforms as T

class Pictures(Dataset):
    def __init__(self, *transforms):
        self.transform = T.Compose(list(transforms))

    def __len__(self):
        return 128

    def __getitem__(self, index):
        return self.transform(Image.new("L", (256, 256), index)), index % 2

data = {dataset}
loader = DataLoader(data, batch_size=16, shuffle=True)
model = torch.nn.Linear(64, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range({epochs}):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.flatten(1)), y).backward()
        optimizer.step()
    print(len(loader.dataset))
    {each_epoch}
"""
PLAIN = "Pictures(T.Resize(8), T.ToTensor())"


def script(dataset, epochs=4, each_epoch=""):
    return SCRIPT.format(dataset=dataset, epochs=epochs, each_epoch=each_epoch)


@pytest.mark.parametrize(
    ("dataset", "wrapper"),
    [
        (PLAIN, "CachedDataset(data)"),
        ("Pictures(T.Resize(10), T.RandomCrop(8), T.ToTensor())", "PartlyCached(data, 1)"),
        ("TensorDataset(torch.randn(128, 64), torch.arange(128) % 2)", "WholeBatches(data)"),
    ],
)
@pytest.mark.thorough(after=1)
def test_only_the_work_that_never_changes_is_kept(lab, dataset, wrapper):
    assert wrapper in lab.probe(script(dataset)).proven("repeated-transform")


def test_one_epoch_repeats_nothing(lab):
    assert lab.probe(script(PLAIN, epochs=1)).state("repeated-transform") == "passed"


@pytest.mark.parametrize(
    ("each_epoch", "reason"),
    [
        ("if epoch == 3: data.transform = T.ToTensor()", "may change the dataset"),
        ("if epoch == 3: print(loader.dataset[0])", "uses the loader's dataset"),
    ],
)
def test_code_that_the_survey_never_reached_is_read(lab, each_epoch, reason):
    assert reason in lab.probe(script(PLAIN, each_epoch=each_epoch)).findings("repeated-transform")[0].declined


def test_another_options_random_transform_is_not_frozen(lab):
    other = f"{PLAIN}\nif len(data) > 1000:\n    data = Pictures(T.RandomCrop(8), T.ToTensor())"
    assert "another dataset" in lab.probe(script(other)).findings("repeated-transform")[0].declined


def test_a_dataset_that_is_one_array_is_transformed_at_once(lab):
    raw, chance = lab.folder / "MNIST/raw", random.Random(0)
    raw.mkdir(parents=True)
    for name in ("train", "t10k"):
        (raw / f"{name}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 256, 8, 8) + chance.randbytes(256 * 64)
        )
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 256) + b"\0\1" * 128)
    dataset = "datasets.MNIST('.', transform=T.Compose([T.ToTensor(), T.Normalize(0.1, 0.3)]))"
    assert "CachedImages(data)" in lab.probe(script(dataset)).proven("repeated-transform")
