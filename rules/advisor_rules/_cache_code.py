"""The classes that `repeated-transform` writes into the user's file."""

import libcst as cst

from advisor.model.base import Edit
from advisor.patching import edits
from advisor.patching.source import Source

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
    """Prepares every sample once, then serves whole batches from memory."""

    def __init__(self, dataset):
        self.length = len(dataset)
        self.samples = {default_collate}([dataset[i] for i in range(self.length)])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {lookup}

    def __getitems__(self, indices):
        return self[{as_tensor}(indices)]'''

WHOLE_ARRAY = '''class {name}({Dataset}):
    """Does ToTensor and Normalize for all images at once, then serves whole batches. It suits no other transform."""

    def __init__(self, dataset):
        images = {as_tensor}(dataset.data).{lookup}.float().div(255)
        for normalize in getattr(dataset.transform, "transforms", [])[1:]:
            images = normalize(images)
        self.images, self.labels = images, {as_tensor}(dataset.targets)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return [self.images[index], self.labels[index]]

    def __getitems__(self, indices):
        return self[{as_tensor}(indices)]'''

TO_CHANNELS_FIRST = {
    **{f"torchvision.datasets.mnist.{name}MNIST": "unsqueeze(1)" for name in ("", "Fashion", "K", "E")},
    **{f"torchvision.datasets.cifar.CIFAR{classes}": "permute(0, 3, 1, 2).contiguous()" for classes in (10, 100)},
}
"""The datasets that hold all their images in one array of bytes."""

PREFIX_MARK = "then only the random ones"
PREFIX = f'''class {{name}}({{Dataset}}):
    """Applies the first `count` transforms once, {PREFIX_MARK} on each fetch."""

    def __init__(self, dataset, count):
        compose, transforms = type(dataset.transform), dataset.transform.transforms
        self.transform = compose(transforms[count:])
        dataset = {{copy}}(dataset)
        dataset.transform = compose(transforms[:count])
        self.samples = [dataset[i] for i in range(len(dataset))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample, *rest = self.samples[index]
        return self.transform(sample), *rest'''

LAYOUTS = {
    "list": ("CachedDataset", "[column[index] for column in self.samples]"),
    "dict": ("CachedRecords", "{key: column[index] for key, column in self.samples.items()}"),
    "tensor": ("CachedTensor", "self.samples[index]"),
}
NAMES = ("WholeBatches", "PartlyCached", "CachedImages", *(name for name, _ in LAYOUTS.values()))
REFERENCES = ("torch.utils.data.Dataset", "torch.utils.data.default_collate", "torch.as_tensor", "copy.copy")


def batch_cache(source: Source, user: cst.CSTNode, layout: str | None) -> tuple[str, list[Edit]]:
    """The class's name and definition. Without a layout, the dataset's own tensors serve as the cache."""
    if layout is None:
        return _define(source, user, BATCHED, "WholeBatches")
    return _define(source, user, CACHED, *LAYOUTS[layout])


def array_cache(source: Source, user: cst.CSTNode, dataset_type: str) -> tuple[str, list[Edit]]:
    return _define(source, user, WHOLE_ARRAY, "CachedImages", TO_CHANNELS_FIRST[dataset_type])


def prefix_cache(source: Source, user: cst.CSTNode) -> tuple[str, list[Edit]]:
    return _define(source, user, PREFIX, "PartlyCached")


def _define(source: Source, user: cst.CSTNode, template: str, name: str, lookup: str = "") -> tuple[str, list[Edit]]:
    words, imports = {"name": source.unused_name(name), "lookup": lookup}, []
    for full in REFERENCES:
        if f"{{{(short := full.rpartition('.')[2])}}}" in template:
            words[short], needed = edits.reference(source, full)
            imports += needed
    return words["name"], [*imports, *edits.define_before(source, user, template.format(**words))]
