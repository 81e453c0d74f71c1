"""Finds the models that are wrapped in DistributedDataParallel, and where."""

import libcst as cst

from advisor.analysis.recorded_calls import called_name
from advisor.engine import Evidence, NotApplicable
from advisor.model.recording import Model
from advisor.patching import Source

WRAPPERS = ("DistributedDataParallel", "DDPStrategy", "DistributedDataParallelKwargs")
"""Lightning's and Accelerate's take the same options as torch's."""


def wrapped_models(evidence: Evidence) -> list[Model]:
    models = [model for model in evidence.survey.models if model.ddp and "DistributedDataParallel" in model.layers]
    if not models or evidence.settings.world_size < 2:
        raise NotApplicable("no model is trained with DistributedDataParallel over several processes")
    return models


def wrappings(evidence: Evidence) -> list[tuple[Source, cst.Call]]:
    return [
        (source, call)
        for source in evidence.project.sources()
        for call in source.find(cst.Call)
        if called_name(source, call) in WRAPPERS and evidence.ran(source.file, source.lines(call))
    ]
