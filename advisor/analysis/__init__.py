"""Questions about the user's code and recordings that several rules ask. It is part of the rule API.

The names here say what a fix may take as fixed, and what an expression may stand for. Each module beside this one
answers the questions of one topic.
"""

from advisor.analysis.assumptions.assumption import Assumption, require
from advisor.analysis.assumptions.attributes import CallsTorch, OnlyCalled, SetOnce, Unhooked
from advisor.analysis.assumptions.datasets import DatasetUnchanged, DrawsAsSeen, Fetching, fetching
from advisor.analysis.assumptions.features import (
    DifferentiatedOnce,
    NeverPasses,
    NeverSets,
    NeverUses,
    NoOptimizerStateLoaded,
)
from advisor.analysis.assumptions.sharing import readers_elsewhere
from advisor.analysis.assumptions.tensors import CopyWillDo, NotChangedInPlace, may_be_a_weight
from advisor.analysis.assumptions.weights import (
    AllLayersUsed,
    GradientsUnread,
    InNoOptimizer,
    NotSwitched,
    TensorsKept,
    WeightsKept,
)
from advisor.analysis.flow.expressions import index_key
from advisor.analysis.flow.heap import is_loader
from advisor.analysis.flow.library import MAY_COPY, is_optimizer, is_random
from advisor.analysis.flow.periods import Period, after, callbacks, during, function_of, is_conditional, is_main_guard
from advisor.analysis.flow.program import Program, is_within
from advisor.analysis.flow.things import NONE, Place, Thing, Things, Use, Write

__all__ = [
    "MAY_COPY",
    "NONE",
    "AllLayersUsed",
    "Assumption",
    "CallsTorch",
    "CopyWillDo",
    "DatasetUnchanged",
    "DifferentiatedOnce",
    "DrawsAsSeen",
    "Fetching",
    "GradientsUnread",
    "InNoOptimizer",
    "NeverPasses",
    "NeverSets",
    "NeverUses",
    "NoOptimizerStateLoaded",
    "NotChangedInPlace",
    "NotSwitched",
    "OnlyCalled",
    "Period",
    "Place",
    "Program",
    "SetOnce",
    "TensorsKept",
    "Thing",
    "Things",
    "Unhooked",
    "Use",
    "WeightsKept",
    "Write",
    "after",
    "callbacks",
    "during",
    "fetching",
    "function_of",
    "index_key",
    "is_conditional",
    "is_loader",
    "is_main_guard",
    "is_optimizer",
    "is_random",
    "is_within",
    "may_be_a_weight",
    "readers_elsewhere",
    "require",
]
