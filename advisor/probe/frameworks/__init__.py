"""Follows the loops of Lightning and of the Hugging Face Trainer as if they were the script's own."""

from functools import partial

from ..faults import hook_library
from ..hooks.imports import when_imported
from ..spec import Spec
from . import huggingface, hydra, lightning


def follow_frameworks(spec: Spec) -> None:
    when_imported("hydra._internal.hydra", hydra.run_once)
    hook_library("hydra._internal.utils", hydra.let_errors_through)
    for package in (*lightning.PACKAGES, *lightning.FABRIC_PACKAGES):
        hook_library(f"{package}.strategies.launchers.subprocess_script", partial(lightning.ask_for_ranks, spec))
    if spec.mode != "bare":
        for package in lightning.PACKAGES:
            hook_library(package, partial(lightning.follow, spec))
        hook_library("transformers.trainer", partial(huggingface.follow, spec))
