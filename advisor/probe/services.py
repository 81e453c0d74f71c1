"""Keeps a run out of experiment trackers and model hubs. Arguments beat variables, so both are set."""

import os
from typing import Any

from .frameworks.copies import replace_copies
from .imports import when_imported, wrap
from .spec import Spec

HUB_WRITES = (
    *("create_repo", "create_commit", "create_branch", "create_tag", "delete_repo", "delete_file", "delete_folder"),
    *("upload_file", "upload_folder", "upload_large_folder"),
)
VARIABLES = {
    "wandb": {"WANDB_MODE": "disabled"},
    "comet_ml": {"COMET_MODE": "offline", "COMET_START_ONLINE": "0"},
    "neptune": {"NEPTUNE_MODE": "debug"},
    "swanlab": {"SWANLAB_MODE": "disabled"},
}
HARMLESS_TRACKERS = ("tensorboard", "wandb", "comet", "mlflow", "neptune", "clearml", "swanlab")
"""They write only files, or are switched off here. A framework's other trackers are left out of the run."""


def switch_off_services(spec: Spec) -> None:
    for name, variables in VARIABLES.items():
        when_imported(name, lambda _, variables=variables: os.environ.update(variables))  # type: ignore[misc]
    when_imported("wandb", _quiet_wandb)
    when_imported("neptune", lambda neptune: _force(neptune, "init_run", mode="debug"))
    when_imported("swanlab", lambda swanlab: _force(swanlab, "init", mode="disabled"))
    when_imported("comet_ml", _quiet_comet)
    when_imported("clearml", lambda clearml: clearml.Task.set_offline(True))
    when_imported("mlflow", lambda mlflow: _local_mlflow(mlflow, spec.folder))
    when_imported("huggingface_hub.hf_api", _no_uploads)
    when_imported("transformers.trainer", _quiet_trainer)
    when_imported("accelerate.accelerator", _quiet_accelerate)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(f"{package}.loggers.litlogger", _quiet_litlogger)


def _force(owner: Any, name: str, **forced: Any) -> None:
    if hasattr(owner, name):
        wrap(owner, name)(lambda original, *args, **kwargs: original(*args, **kwargs | forced))


def _quiet_wandb(wandb: Any) -> None:
    _force(wandb, "init", mode="disabled")
    wandb.login = lambda *args, **kwargs: True


def _quiet_comet(comet: Any) -> None:
    _force(comet, "start", online=False)
    if hasattr(comet, "Experiment"):
        _force(comet.Experiment, "__init__", disabled=True)


def _local_mlflow(mlflow: Any, folder: str) -> None:
    uri = os.environ["MLFLOW_TRACKING_URI"] = "file:" + os.path.join(folder, "mlruns")
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    for name in ("set_tracking_uri", "set_registry_uri"):
        if hasattr(mlflow, name):
            wrap(mlflow, name)(lambda original, *args, **kwargs: original(uri))
    if hasattr(mlflow, "MlflowClient"):
        wrap(mlflow.MlflowClient, "__init__")(lambda original, client, *args, **kwargs: original(client, uri, uri))


def _no_uploads(api: Any) -> None:
    from unittest.mock import MagicMock

    for name in HUB_WRITES:
        replace_copies(getattr(api, name, None), MagicMock(name=name), name)
        for owner in (api.HfApi, api):
            setattr(owner, name, MagicMock(name=name))


def _quiet_trainer(module: Any) -> None:
    for name in ("init_hf_repo", "push_to_hub", "_push_from_checkpoint"):
        setattr(module.Trainer, name, lambda *args, **kwargs: None)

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
