"""Stands in for experiment trackers and uploads, so that a script which uses them goes on.

Safety does not rest on this list: `network.py` holds back whatever it misses.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from ..frameworks.copies import replace_copies
from ..hooks.imports import when_imported, wrap
from ..spec import Spec
from .network import RelayClient

HUB_UPLOADS = (
    *("create_repo", "create_commit", "create_branch", "create_tag", "delete_repo", "delete_file", "delete_folder"),
    *("upload_file", "upload_folder", "upload_large_folder"),
)
VARIABLES = {
    "comet_ml": {"COMET_MODE": "offline", "COMET_START_ONLINE": "0"},
    "neptune": {"NEPTUNE_MODE": "debug"},
    "swanlab": {"SWANLAB_MODE": "disabled"},
}
HARMLESS_TRACKERS = ("tensorboard", "wandb", "comet", "mlflow", "neptune", "clearml", "swanlab")
"""They write only files, or are switched off here. A framework's other trackers are left out of the run."""
MLFLOW_REGISTRIES = {
    "mlflow.tracking._tracking_service.registry": ("TrackingStoreRegistry", "_resolve_tracking_uri"),
    "mlflow.tracking._model_registry.registry": ("ModelRegistryStoreRegistry", "_resolve_registry_uri"),
}


def switch_off_services(spec: Spec) -> None:
    relay = RelayClient(spec)
    for name, variables in VARIABLES.items():
        _stand_in(name, lambda _, variables=variables: os.environ.update(variables))  # type: ignore[misc]
    _stand_in("wandb", lambda wandb: _quiet_wandb(wandb, relay, spec.relay))
    _stand_in("neptune", lambda neptune: _force(neptune, "init_run", mode="debug"))
    _stand_in("swanlab", lambda swanlab: _force(swanlab, "init", mode="disabled"))
    _stand_in("comet_ml", _quiet_comet)
    _stand_in("clearml", lambda clearml: clearml.Task.set_offline(True))
    for name in MLFLOW_REGISTRIES:
        _stand_in(name, lambda module: _local_mlflow(module, relay, spec.folder))
    _stand_in("huggingface_hub.hf_api", lambda api: _no_uploads(api, relay))
    _stand_in("transformers.trainer", lambda module: _quiet_trainer(module, relay))
    _stand_in("accelerate.accelerator", _quiet_accelerate)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        _stand_in(f"{package}.loggers.litlogger", _quiet_litlogger)


def _stand_in(name: str, install: Callable[[Any], None]) -> None:
    def install_if_known(module: Any) -> None:
        with contextlib.suppress(AttributeError):  # another version, or a module of the user's with that name
            install(module)

    when_imported(name, install_if_known)


def _force(owner: Any, name: str, **forced: Any) -> None:
    if hasattr(owner, name):
        wrap(owner, name)(lambda original, *args, **kwargs: original(*args, **kwargs | forced))


def _quiet_wandb(wandb: Any, relay: RelayClient, proxy: str) -> None:
    # Its requests are made by a program in Go, which passes the usual proxy by for a server on this machine.
    os.environ.update(WANDB_HTTP_PROXY=proxy, WANDB_HTTPS_PROXY=proxy, WANDB_ERROR_REPORTING="false")

    def is_off(what: str) -> bool:
        return relay.stands_in(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai"), what)

    @wrap(wandb, "init")
    def _(start: Any, *args: Any, **kwargs: Any) -> Any:
        return start(*args, **kwargs | ({"mode": "disabled"} if is_off("wandb.init") else {}))

    @wrap(wandb, "login")
    def _(log_in: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(log_in).bind(*args, **kwargs).arguments
        variables = {"WANDB_API_KEY": given.get("key"), "WANDB_BASE_URL": given.get("host")}
        os.environ.update({name: value for name, value in variables.items() if value})  # reads need them
        return True


def _quiet_comet(comet: Any) -> None:
    _force(comet, "start", online=False)
    if hasattr(comet, "Experiment"):
        _force(comet.Experiment, "__init__", disabled=True)


def _local_mlflow(module: Any, relay: RelayClient, folder: str) -> None:
    """Where the store is chosen, so that it does not matter how or when the script names its server."""
    registry, resolver = MLFLOW_REGISTRIES[module.__name__]
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    stores: dict[str, Any] = {}

    @wrap(getattr(module, registry), "get_store")
    def _(get_store: Any, owner: Any, store_uri: str | None = None, *args: Any, **kwargs: Any) -> Any:
        utilities = __import__(module.__package__, fromlist=["utils"]).utils
        uri = str(getattr(utilities, resolver)(store_uri))
        real = functools.partial(get_store, owner, store_uri, *args, **kwargs)
        is_on_disk = urlsplit(uri).scheme in ("file", "sqlite", "") and uri != "databricks"
        if uri not in stores and (is_on_disk or relay.stands_in(uri, "MLflow's logging")):
            is_guarded = is_on_disk or uri.startswith(("http", "databricks"))  # a database's driver may be native
            stores[uri] = _Scratch(get_store(owner, f"file:{os.path.join(folder, 'mlruns')}"), is_guarded and real)
        return stores.get(uri) or real()


class _Scratch:
    """An MLflow store in the run's scratch. What it does not know, such as an earlier run, is asked of the real one."""

    def __init__(self, local: Any, real: Any) -> None:
        self._local, self._real = local, real

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._local, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return found(*args, **kwargs)
            except Exception as error:
                if not self._real or getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                    raise
            return getattr(self._real(), name)(*args, **kwargs)

        return call if inspect.ismethod(found) else found


def _no_uploads(api: Any, relay: RelayClient) -> None:
    from unittest.mock import MagicMock

    def upload(method: Any, client: Any, *args: Any, **kwargs: Any) -> Any:
        is_off = relay.stands_in(client.endpoint, method.__name__)
        return MagicMock(name=method.__name__) if is_off else method(client, *args, **kwargs)

    for name in (name for name in HUB_UPLOADS if hasattr(api, name)):
        wrap(api.HfApi, name)(upload)
        replace_copies(getattr(api, name), getattr(api.api, name), name)


def _quiet_trainer(module: Any, relay: RelayClient) -> None:
    def push(method: Any, *args: Any, **kwargs: Any) -> Any:
        hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        return None if relay.stands_in(hub, "Trainer.push_to_hub") else method(*args, **kwargs)

    for name in ("init_hf_repo", "push_to_hub", "_push_from_checkpoint"):
        wrap(module.Trainer, name)(push)

    @wrap(module.CallbackHandler, "add_callback")
    def _(add: Any, handler: Any, callback: Any) -> None:
        kind = callback if isinstance(callback, type) else type(callback)
        trackers = [base for base in kind.__mro__ if base.__module__.startswith("transformers.integrations")]
        if all(base.__name__.lower().startswith(HARMLESS_TRACKERS) for base in trackers):
            add(handler, callback)


def _quiet_accelerate(module: Any) -> None:
    @wrap(module.Accelerator, "init_trackers")
    def _(start: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        named = (each for each in accelerator.log_with if isinstance(each, module.LoggerType))
        remote = [each for each in named if not str(each).startswith(HARMLESS_TRACKERS)]
        accelerator.log_with = [each for each in accelerator.log_with if each not in remote]
        start(accelerator, *args, **kwargs)


def _quiet_litlogger(module: Any) -> None:
    from unittest.mock import MagicMock

    module.LitLogger.experiment = MagicMock(name="experiment")
