"""Finds who in the project can write or read what a fix takes as fixed, also in lines that no run reached."""

from advisor.analysis.assumption import Assumption, require
from advisor.analysis.attributes import CallsTorch, OnlyCalled, SetOnce, Unhooked
from advisor.analysis.datasets import DatasetUnchanged, DrawsAsSeen, Fetching, fetching
from advisor.analysis.features import DifferentiatedOnce, NeverPasses, NeverSets, NeverUses, NoOptimizerStateLoaded
from advisor.analysis.periods import Period, after, callbacks, during
from advisor.analysis.program import Program
from advisor.analysis.tensors import CopyWillDo, NotChangedInPlace
from advisor.analysis.things import Place
from advisor.analysis.weights import AllLayersUsed, GradientsUnread, InNoOptimizer, NotSwitched, TensorsKept

__all__ = [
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
    "Unhooked",
    "after",
    "callbacks",
    "during",
    "fetching",
    "require",
]
