"""A value is changed where it is set, however it travels."""

import pytest

from advisor.testing import Lab

SCRIPT = """
    import argparse, dataclasses, json, tomllib
    import torch, yaml
    import settings
    from settings import IMPORTED as RENAMED
    from torch.utils.data import DataLoader as Loader

    parser = argparse.ArgumentParser()
    parser.add_argument("--readers", dest="n", type=int, default=11)
    parser.add_argument("-j", "--jobs", type=int, default=99)
    args = parser.parse_args()
    from_json, from_yaml = json.load(open("c.json")), yaml.safe_load(open("c.yaml"))
    from_toml = tomllib.load(open("c.toml", "rb"))
    data = range(8)

    @dataclasses.dataclass
    class Config:
        field: int = 12

    class Trainer:
        def __init__(self, count):
            self.count = count

        def loader(self):
            return Loader(data, num_workers=self.count)

    def helper(size=13, **options):
        return Loader(data, num_workers=size)

    def passes_on(**options):
        return Loader(data, **options)

    def computed():
        return 14

    if args.n > 1000:
        branch = 15
    else:
        branch = 15  # ran
    options = {"batch_size": 2}
    options.update(num_workers=16)
    Loader(data, num_workers=10)
    Loader(data, num_workers=int(args.n))
    Loader(data, num_workers=Config().field)
    helper()
    Loader(data, num_workers=computed())
    Loader(data, num_workers=branch)
    Loader(data, **options)
    Trainer(17).loader()
    helper(18)
    passes_on(num_workers=19)
    Loader(data, num_workers=RENAMED)
    Loader(data, num_workers=settings.ATTRIBUTE)
    Loader(data, num_workers=from_json["data"]["procs"])
    Loader(data, num_workers=from_yaml["train"].get("k"))
    Loader(data, num_workers=from_toml["io"]["t"])
    Loader(data, num_workers=args.jobs)
    Loader(data, num_workers=args.n + 15)

    model = torch.nn.Linear(2, 1)
    for step in range(8):
        model(torch.ones(2)).backward()
"""
FILES = {
    "settings_py": "IMPORTED = 20\nATTRIBUTE = 21\n",
    "c_json": '{\n\t"data": {"procs": 22, "other": 22}\n}',
    "c_yaml": "test:\n  k: 23\ntrain:\n  k: 23  # readers\n",
    "c_toml": "[io]\nt = 24\n",
}


@pytest.fixture(scope="module")
def evidence(launcher, tmp_path_factory):
    return Lab(launcher, tmp_path_factory.mktemp("origins")).probe(SCRIPT, ["-j", "25"], **FILES).evidence


def origin_of(evidence, value):
    (loader,) = [loader for loader in evidence.survey.loaders if loader.workers == value]
    return evidence.origins.origin(evidence.origins.keyword(loader.stack, "num_workers"), value)


@pytest.mark.parametrize(
    ("value", "line"),
    [
        (10, "Loader(data, num_workers=7)"),
        (11, 'parser.add_argument("--readers", dest="n", type=int, default=7)'),
        (12, "    field: int = 7"),
        (13, "def helper(size=7, **options):"),
        (14, "    return 7"),
        (15, "    branch = 7  # ran"),
        (16, "options.update(num_workers=7)"),
        (17, "Trainer(7).loader()"),
        (18, "helper(7)"),
        (19, "passes_on(num_workers=7)"),
        (20, "IMPORTED = 7"),
        (21, "ATTRIBUTE = 7"),
        (22, '\t"data": {"procs": 7, "other": 22}'),
        (23, "  k: 7  # readers"),
        (24, "t = 7"),
    ],
)
def test_the_edit_lands_where_the_value_is_set(evidence, value, line):
    diff = evidence.project.diff(origin_of(evidence, value).set_to(7).edits)
    assert [each[1:] for each in diff.splitlines()[2:] if each.startswith("+")] == [line]


def test_a_value_from_the_command_line_changes_the_command(evidence):
    change = origin_of(evidence, 25).set_to(7)
    assert not change.edits
    assert evidence.job.patched({}, change.options).command == ["train.py", "-j", "7"]


def test_a_computed_value_has_no_origin(evidence):
    assert origin_of(evidence, 26) is None
