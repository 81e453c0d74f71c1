"""What Hydra composed the configuration from, and a guard against its sweeps."""

from typing import Any, NoReturn

from ...model.recording import HydraLayer
from ..hooks.imports import when_imported, wrap


def run_once(module: Any) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:  # a launcher may submit jobs to a cluster
        raise SystemExit("Hydra's multirun starts several jobs. Check one of them: leave out --multirun.")

    module.Hydra.multirun = refuse


def let_errors_through(module: Any) -> None:
    """Hydra prints a crash and exits, which would hide its traceback from the probe."""
    module.run_and_report = lambda function: function()


def watch_layers(layers: list[HydraLayer]) -> None:
    """Keep `layers` as the configs of the latest composition, in the order in which they were merged."""

    def install(module: Any) -> None:
        @wrap(module.ConfigLoaderImpl, "load_configuration")
        def _(compose: Any, *args: Any, **kwargs: Any) -> Any:
            layers.clear()
            return compose(*args, **kwargs)

        @wrap(module.ConfigLoaderImpl, "_load_single_config")
        def _(load: Any, loader: Any, default: Any, *args: Any, **kwargs: Any) -> Any:
            if (default.package or "").partition(".")[0] != "hydra":
                layers.append(HydraLayer(name=default.config_path, package=default.package or ""))
            return load(loader, default, *args, **kwargs)

    when_imported("hydra._internal.config_loader_impl", install)
