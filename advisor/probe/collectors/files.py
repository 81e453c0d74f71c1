"""The user's files that a run reads: its code, its settings, and what Hydra composed them from."""

import os
import sys
from typing import Any

from ...model.recording import HydraLayer
from ..collector import Collector
from ..frameworks import hydra
from .settings import TorchSettings

CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")


class Sources(Collector[list[str]]):
    name = "sources"

    def result(self) -> list[str]:
        return self.run.sites.sources()


class Configs(Collector[list[str]]):
    name = "configs"

    def start(self) -> None:
        self._settings = self.run.use(TorchSettings)
        self._files: list[str] = []
        sys.addaudithook(self._audit)

    def result(self) -> list[str]:
        return self._files

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(CONFIG_SUFFIXES) and not arguments[2] & 3:
            file = self.run.sites.user_file(os.path.abspath(arguments[0]))
            if file and file not in self._files and not self._settings.training_has_begun:
                self._files.append(file)


class HydraLayers(Collector[list[HydraLayer]]):
    name = "hydra"

    def start(self) -> None:
        self._layers: list[HydraLayer] = []
        hydra.watch_layers(self._layers)

    def result(self) -> list[HydraLayer]:
        return self._layers
