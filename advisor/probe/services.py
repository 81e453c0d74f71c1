"""Keeps a run out of experiment trackers and model hubs. Arguments beat variables, so both are set."""

import os
from typing import Any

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
        for owner in (api.HfApi, api):
            setattr(owner, name, MagicMock(name=name))
