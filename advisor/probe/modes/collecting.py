"""Sets up the collectors of a survey or a gate run, and puts their records into its recording."""

import runpy
import sys
from typing import Any

from ...model.record import as_json
from .. import collector, faults
from ..collector import CollectingRun, Collector
from ..collectors.arguments import Options
from ..collectors.checkpoints import Checkpoints
from ..collectors.files import Configs, HydraLayers, Sources
from ..collectors.frameworks import Frameworks
from ..collectors.graphs import Graphs
from ..collectors.loaders import Loaders
from ..collectors.models import Models
from ..collectors.optimizers import Optimizers
from ..collectors.settings import TorchSettings
from ..hooks.work import Work
from ..process.session import Session

IN_EVERY_RUN = (
    Frameworks,
    Loaders,
    Optimizers,
    Models,
    TorchSettings,
    Options,
    Configs,
    HydraLayers,
    Checkpoints,
    Sources,
    Graphs,
)
"""A gate run has them too, so that a fix can check that it took effect."""


class Collecting(CollectingRun):
    def __init__(self, session: Session) -> None:
        super().__init__(session.sites, Work(session.loops))
        self._plug_ins: list[Collector[Any]] = []
        self._unloaded: dict[str, str] = {}
        for kind in IN_EVERY_RUN:
            self.use(kind)

    def load(self, name: str, file: str, class_name: str) -> None:
        """A plug-in's file is run by itself, since the rest of its package would import the advisor."""
        sys.modules["advisor.probe.collector"] = collector
        self.sites.files[file] = None
        try:
            self._plug_ins.append(self.use(runpy.run_path(file, run_name=f"_advisor_{name}")[class_name]))
        except (Exception, SystemExit) as error:
            self._unloaded[name] = collector.describe(name, error, file)
            faults.noted.append(self._unloaded[name])

    def fields(self) -> dict[str, Any]:
        """Of the recording."""
        fields: dict[str, Any] = {}
        for each in self.collectors.values():
            if each in self._plug_ins:
                fields.setdefault("from_plug_ins", {})[each.name] = each.safely(lambda c: as_json(c.result()), each)
            elif (record := each.safely(each.result)) is not None:
                fields |= vars(record) if len(each.fills) > 1 else {next(iter(each.fills), each.name): record}
        failed = (each for each in self.collectors.values() if each.error)
        errors = {field: each.error for each in failed for field in each.fills or [each.name]}
        return fields | {"failed_collectors": errors | self._unloaded}
