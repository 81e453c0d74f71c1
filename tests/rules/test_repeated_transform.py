import pytest

SCRIPT = """
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms as T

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
