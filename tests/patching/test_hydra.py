"""Fixes land in the YAML that Hydra composed from, or in an override."""

import pytest

from advisor.model.base import AdvisorError
from advisor.model.recording import HydraLayer
from advisor.patching.hydra_config import HydraConfig
from advisor.patching.project import Project
from advisor.patching.source import Declined
from advisor.testing import write
from harness import snapshot

pytestmark = pytest.mark.slow

pytest.importorskip("hydra")

SCRIPT = """
    import time

    import hydra
    import torch
    from hydra.utils import instantiate
    from torch.utils.data import DataLoader

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            time.sleep(0.005)
            return torch.full((8,), index / 24)

    def make_loader(dataset, batch_size, num_workers=0):
        return DataLoader(dataset, batch_size, num_workers=num_workers)

    @hydra.main(config_path="conf", config_name="config", version_base="1.3")
    def main(cfg):
        model = torch.nn.Linear(8, 1)
        optimizer = instantiate(cfg.optimizer)(model.parameters())
        loader = {loader}
        for epoch in range(3):
            for x in loader:
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.save(model.state_dict(), "model.pt")

    if __name__ == "__main__":
        main()
"""
CONFIG = """
    defaults:
      - data: small
      - optimizer: adam
      - _self_

    cores: 0
    other:
      num_workers: 0
    hydra:
      job:
        chdir: true
"""
FILES = {
    "conf__config_yaml": CONFIG,
    "conf__optimizer__adam_yaml": "_target_: torch.optim.Adam\n_partial_: true\nlr: 0.01  # tuned\n",
    "conf__data__large_yaml": "batch_size: 8\nnum_workers: 0\n",
}


def probed(lab, loader, data, arguments=()):
    return lab.probe(SCRIPT.format(loader=loader), arguments, conf__data__small_yaml=data, **FILES)


def changed(probe, fix):
    return {file: text.decode() for file, text in probe.evidence.project.patched(fix.edits).items()}


def test_an_instantiated_loader_is_changed_in_its_group_and_nothing_is_written(lab):
    data = "_target_: torch.utils.data.DataLoader\nbatch_size: 4\n"
    probe = probed(lab, "instantiate(cfg.data, Slow())", data)
    before, fix = snapshot(lab.folder), probe.fix("loader-stall")
    wanted = f"{data}num_workers: {fix.workers}\npersistent_workers: true\n"
    assert changed(probe, fix) == {"conf/data/small.yaml": wanted}
    assert probe.gate(fix).passed
    assert snapshot(lab.folder) == before
    assert not (lab.folder / "outputs").exists()

    optimizer = probe.evidence.survey.optimizers[0]
    fused = probe.evidence.origins.give(optimizer, "fused", "True")
    assert changed(probe, fused)["conf/optimizer/adam.yaml"].endswith("# tuned\nfused: true\n")


def test_an_interpolation_is_followed_through_a_function_that_hydra_calls(lab):
    data = "_target_: __main__.make_loader\nbatch_size: 4\nnum_workers: ${cores}\n"
    probe = probed(lab, "instantiate(cfg.data, Slow())", data)
    fix = probe.fix("loader-stall")
    assert f"cores: {fix.workers}\nother:\n  num_workers: 0" in changed(probe, fix)["conf/config.yaml"]
    assert probe.gate(fix).passed


@pytest.mark.thorough
def test_a_value_from_the_command_line_stays_an_override(lab):
    arguments = ["other.num_workers=0", "data=large", "data.num_workers=0"]
    probe = probed(lab, "DataLoader(Slow(), **cfg.data)", "batch_size: 4\n", arguments)
    fix = probe.fix("loader-stall")
    assert fix.options == {"data.num_workers": str(fix.workers)}
    assert changed(probe, fix) == {"conf/data/large.yaml": "batch_size: 8\nnum_workers: 0\npersistent_workers: true\n"}
    assert probe.gate(fix).passed


def test_a_sweep_is_refused(lab):
    with pytest.raises(AdvisorError, match="leave out --multirun"):
        probed(lab, "DataLoader(Slow())", "batch_size: 4\n", ["--multirun", "cores=0,1"])


def test_a_crash_keeps_its_traceback(lab):
    with pytest.raises(AdvisorError, match=r"ZeroDivisionError: division by zero\s+It fails without"):
        probed(lab, "1 / 0", "batch_size: 4\n")


def composed(folder, layers, arguments=(), **files):
    write(folder, **files)
    project = Project(folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*.yaml")])
    layers = [HydraLayer(name=name, package=package) for name, package in layers]
    return project, HydraConfig(project, layers, arguments)


def test_the_last_layer_is_changed(tmp_path):
    layers = [("data/a", "data"), ("experiment/x", "")]
    project, config = composed(tmp_path, layers, data__a_yaml="n: 0\n", experiment__x_yaml="data: {n: 0}\n")
    assert project.patched(config.assign("data", "n", 2).edits) == {"experiment/x.yaml": b"data: {n: 2}\n"}


def test_a_file_that_serves_two_nodes_gets_overrides(tmp_path):
    _, config = composed(tmp_path, [("loader", "train"), ("loader", "val")], loader_yaml="n: 0\n")
    assert config.assign("train", "n", 2).options == {"train.n": "2"}
    assert config.assign("train", "new", True).options == {"++train.new": "True"}


def test_a_key_that_another_follows_is_not_changed_alone(tmp_path):
    _, config = composed(tmp_path, [("c", "")], c_yaml="train:\n  n: 0\nval:\n  n: ${..train.n}\n  loop: ${.loop}\n")
    assert config.origin("val.n", 0) == config.origin("train.n", 0) is not None
    with pytest.raises(Declined, match=r"`val\.n` takes its value"):
        config.assign("train", "n", 2)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (b"a:\r\n  x: 1\r\n  y:\r\n    - 2\r\n", b'a:\r\n  x: 1\r\n  p: "16-mixed"\r\n  y:\r\n    - 2\r\n'),
        (b"a:\n  x: 1", b'a:\n  x: 1\n  p: "16-mixed"'),
        (b"a: {x: 1}\n", b'a: {x: 1, p: "16-mixed"}\n'),
        (b"a:\n  p: '32'  # full\n", b'a:\n  p: "16-mixed"  # full\n'),
    ],
)
def test_yaml_keeps_its_form(tmp_path, text, wanted):
    project, config = composed(tmp_path, [("c", "")], c_yaml=text)
    assert project.patched(config.assign("a", "p", "16-mixed").edits) == {"c.yaml": wanted}
