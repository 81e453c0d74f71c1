"""What must hold for the whole job before a frozen model's features may be kept."""

from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from advisor.analysis import (
    Assumption,
    DrawsAsSeen,
    InNoOptimizer,
    NotSwitched,
    Period,
    Place,
    Program,
    Things,
    Unhooked,
    WeightsKept,
    after,
    during,
    is_loader,
)
from advisor.engine import Declined, Evidence
from advisor.model.recording import Loader
from advisor.model.samples import FrozenCall, FrozenPart
from advisor_rules.data._datasets import has_unseen_choice, is_built_repeatedly, seen_to_change, stays_as_built


@dataclass(frozen=True)
class ModeKept(Assumption):
    """The patch looks at the model's mode once for each pass."""

    name: str
    layers: Things
    period: Period

    def breaches(self, program: Program) -> Iterator[str]:
        for use in program.uses("train", "eval"):
            if use in self.period and (program.overlap(use.owners, self.layers) or program.is_foreign(use.owners)):
                yield f"{use.site} may change the mode of `{self.name}` within an epoch"


def is_repeatable(evidence: Evidence, loader: Loader) -> bool:
    """Whether it was seen to give each sample the same values every time."""
    dataset = loader.dataset
    if (
        not dataset
        or not dataset.fetch
        or evidence.survey.loaders.index(loader) not in evidence.survey.frozen.steady_loaders
    ):
        return False
    return dataset.fetch.deterministic and not dataset.fetch.changes and not seen_to_change(dataset)


def about_the_model(
    evidence: Evidence, call: FrozenCall, part: FrozenPart, model: Place, loop: Place
) -> list[Assumption]:
    program, name = evidence.program, model.source.code(model.node)
    things, later = program.things(model.node), after(program, call.stack)
    if part.has_random_layers:
        raise Declined(f"`{name}` is in train mode, where other options could make its dropout or BatchNorm count")
    if not part.in_eval_mode and (
        use := next((u for u in program.uses("training") if program.overlap(u.owners, things)), None)
    ):
        raise Declined(f"`{name}` is in train mode, and {use.site} depends on that")
    if any(map(loop.source.is_written, loop.source.mentions(name, loop.node))):
        raise Declined(f"`{name}` is replaced within an epoch")
    return [
        NotSwitched(name, things, later),
        WeightsKept(name, things, later),
        ModeKept(name, things, during(program, [loop])),
        Unhooked(name, things),
        *([InNoOptimizer(name, things)] if part.needs_grad else []),
    ]


def loaders_of(evidence: Evidence, loader: Place) -> list[Loader]:
    """All that may reach the loop, also from calls that did not run."""
    found: list[Loader] = []
    things = [each for each in evidence.program.things(loader.node) if each.kind != "none"]
    for thing in things:
        built = [
            each
            for each in evidence.survey.loaders
            if each.stack and thing.node in evidence.source(each.stack[0]).expressions_at(each.stack[0])
        ]
        if not (is_loader(thing) and built):
            raise Declined(f"the loop at {loader.site} may run over something other than the loaders that were seen")
        found += built
    if not found:
        raise Declined(f"the loader at {loader.site} could not be traced to where it is built")
    return found


def about_the_data(evidence: Evidence, loaders: list[Loader]) -> list[Assumption]:
    if has_unseen_choice(evidence):
        raise Declined("other options of the script build another dataset or transform, which may be random")
    found: list[Assumption] = []
    for loader in loaders:
        site, fetch = loader.stack[0], loader.dataset.fetch if loader.dataset else None
        if not (loader.dataset and fetch and is_repeatable(evidence, loader)):
            raise Declined(f"the loop may also run over the loader of {site}, whose samples change")
        if loader.type != "torch.utils.data.dataloader.DataLoader" or evidence.framework:
            raise Declined("a framework or a subclass stands between the loader and the loop")
        if not (loader.default_collate and fetch.layout and (loader.batch_size or 0) > 1):
            raise Declined("its batches are not plain stacks of tensors")
        if is_built_repeatedly(evidence, loader):
            raise Declined("the loader is built again and again, and so would the features be")
        call = evidence.source(site).call_at(site)
        if any(
            each.star or (each.keyword and each.keyword.value == "collate_fn")
            for each in call.args
            if _may_collate(evidence, each)
        ):
            raise Declined(f"{site} may give the loader a `collate_fn` under other options")
        unchanged = stays_as_built(evidence, loader)
        seen = frozenset(name.rpartition(".")[2] for name in loader.dataset.types)
        found += [unchanged, DrawsAsSeen(unchanged.dataset, seen)]
    return found


def _may_collate(evidence: Evidence, given: cst.Arg) -> bool:
    return not given.star or bool(evidence.program.given("collate_fn"))
