"""The classes that `repeated-transform` writes into the user's file."""

from dataclasses import dataclass

import libcst as cst

from advisor.engine import Edit
from advisor.patching import Source, edits

BATCHED = '''class {name}({Dataset}):
    """Cuts each batch from the tensors in one go, instead of row by row."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]

    def __getitems__(self, indices):
        return list(self.dataset[{as_tensor}(indices)])'''

CACHED = '''class {name}({Dataset}):
    """Prepares every sample once, then serves whole batches from memory, if they fit in `most_bytes`."""

    def __init__(self, dataset, most_bytes={most_bytes}):
        self.dataset, self.samples = dataset, None
        if len(dataset):
            first = {default_collate}([dataset[0]])
            if len(dataset) * {sample_bytes} <= most_bytes:
                self.samples = {default_collate}([dataset[i] for i in range(len(dataset))])

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]

    def __getitems__(self, indices):
        if self.samples is None:
            return {default_collate}([self.dataset[i] for i in indices])
        index = {as_tensor}(indices)
        return {lookup}'''

WHOLE_ARRAY = '''class {name}({Dataset}):
    """Does ToTensor and Normalize for all images at once, then serves whole batches. It suits no other transform.

    A dataset that would not fit in `most_bytes` is read as it is.
    """

    def __init__(self, dataset, most_bytes={most_bytes}):
        self.dataset, self.images = dataset, None
        if 4 * dataset.data.nbytes <= most_bytes:
            images = {as_tensor}(dataset.data).{lookup}.float().div(255)
            for normalize in getattr(dataset.transform, "transforms", [])[1:]:
                images = normalize(images)
            self.images, self.labels = images, {as_tensor}(dataset.targets)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]

    def __getitems__(self, indices):
        if self.images is None:
            return {default_collate}([self.dataset[i] for i in indices])
        index = {as_tensor}(indices)
        return [self.images[index], self.labels[index]]'''

TO_CHANNELS_FIRST = {
    **{f"torchvision.datasets.mnist.{name}MNIST": "unsqueeze(1)" for name in ("", "Fashion", "K", "E")},
    **{f"torchvision.datasets.cifar.CIFAR{classes}": "permute(0, 3, 1, 2).contiguous()" for classes in (10, 100)},
}
"""The datasets that hold all their images in one array of bytes."""

PREFIX = '''class {name}({Dataset}):
    """Applies the first `count` transforms once, if that fits in `most_bytes`, and the rest on each fetch."""

    def __init__(self, dataset, count, most_bytes={most_bytes}):
        compose, transforms = type(dataset.transform), dataset.transform.transforms
        self.dataset, self.transform = dataset, compose(transforms[count:])
        fixed = {copy}(dataset)
        fixed.transform = compose(transforms[:count])
        self.samples, size = [], 0
        for i in range(len(dataset)):
            self.samples.append(fixed[i])
            image = self.samples[i][0]
            size += image.nbytes if hasattr(image, "nbytes") else 4 * image.width * image.height
            if size * len(dataset) > most_bytes * (i + 1):
                self.samples = None
                break

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        if self.samples is None:
            return self.dataset[index]
        sample, *rest = self.samples[index]
        return self.transform(sample), *rest'''

LAYOUTS = {
    "list": (
        "CachedDataset",
        "[column[index] for column in self.samples]",
        "sum(column.nbytes for column in first)",
    ),
    "dict": (
        "CachedRecords",
        "{key: column[index] for key, column in self.samples.items()}",
        "sum(column.nbytes for column in first.values())",
    ),
    "tensor": ("CachedTensor", "self.samples[index]", "first.nbytes"),
}
"""The class's name, how it cuts a batch, and the size of a sample."""
NAMES = ("WholeBatches", "PartlyCached", "CachedImages", *(name for name, *_ in LAYOUTS.values()))
REFERENCES = ("torch.utils.data.Dataset", "torch.utils.data.default_collate", "torch.as_tensor", "copy.copy")


@dataclass(frozen=True)
class Caches:
    """Each method gives a class's name, and the edits that define it above `user`."""

    source: Source
    user: cst.CSTNode
    most_mebibytes: int

    def of_batches(self, layout: str | None) -> tuple[str, list[Edit]]:
        """Without a layout, the dataset's own tensors serve as the cache."""
        if layout is None:
            return self._define(BATCHED, "WholeBatches")
        name, lookup, sample_bytes = LAYOUTS[layout]
        return self._define(CACHED.replace("{sample_bytes}", sample_bytes), name, lookup)

    def of_an_array(self, dataset_type: str) -> tuple[str, list[Edit]]:
        return self._define(WHOLE_ARRAY, "CachedImages", TO_CHANNELS_FIRST[dataset_type])

    def of_a_prefix(self) -> tuple[str, list[Edit]]:
        return self._define(PREFIX, "PartlyCached")

    def _define(self, template: str, name: str, lookup: str = "") -> tuple[str, list[Edit]]:
        source, imports = self.source, []
        words = {"name": source.unused_name(name), "lookup": lookup, "most_bytes": f"{self.most_mebibytes} * 2**20"}
        for full in REFERENCES:
            if f"{{{(short := full.rpartition('.')[2])}}}" in template:
                words[short], needed = edits.reference(source, full)
                imports += needed
        return words["name"], [*imports, *edits.define_before(source, self.user, template.format(**words))]
