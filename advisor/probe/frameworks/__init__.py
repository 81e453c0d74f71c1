"""Follows the loops of Lightning and of the Hugging Face Trainer as if they were the script's own."""

from functools import partial

from ..imports import when_imported
from ..spec import Spec
from . import huggingface, hydra, lightning


def follow_frameworks(spec: Spec) -> None:
    for package in lightning.PACKAGES:
        when_imported(package, partial(lightning.follow, spec))
    when_imported("transformers.trainer", partial(huggingface.follow, spec))
    when_imported("hydra._internal.hydra", hydra.run_once)
    when_imported("hydra._internal.utils", hydra.let_errors_through)
