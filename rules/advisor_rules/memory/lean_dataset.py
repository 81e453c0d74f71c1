from collections.abc import Iterator
from functools import partial

import libcst as cst

from advisor.analysis import NeverUses, NotChangedInPlace, Place, variables
from advisor.analysis.memory import NOTABLE_SHARE, Relief, in_words
from advisor.engine import Cost, Declined, Edit, Evidence, Fix, Problem, rule
from advisor.patching import Source, edits, method_name, receiver
from advisor_rules.memory import _windows

WIDENING = ("float", "double", "long", "astype")
SCALING = ("div", "mul", "sub", "add")
NARROWED_SHARE = 0.75

CONVERTING = '''class {name}({base}):
    """Keeps the data in its narrow type, and converts each sample when it is fetched."""

    def __getitem__(self, index):
        sample = list(super().__getitem__(index))
        sample[{position}] = {before}sample[{position}]{after}
        return tuple(sample)'''


@rule("lean-dataset", "The dataset takes more memory than its content")
def lean_dataset(evidence: Evidence) -> Iterator[Problem]:
    """Overlapping windows that are copied hold each value many times, and bytes that are turned into floats take four
    times their size. Both can wait until a batch is fetched.

    **Found** in a job that is over its memory limit, as data from the set-up that holds a tenth of the peak or more.

    **Fix.** Windows become a view of their series. A conversion such as `.float() / 255` moves to the places that index
    the data, or into a subclass of `TensorDataset`. Class: `exact`.

    **Assumes** that no line, run or not, writes into the data or into what it was made from.

    **Refused** for data that is made in any other way, and for converted data that is used whole.
    """
    overweight = evidence.overweight
    peak = next(iter(overweight.peaks), None)
    for holder in peak.holders if peak else ():
        if (
            peak
            and holder.kind == "data"
            and holder.site
            and holder.name
            and holder.bytes > NOTABLE_SHARE * peak.total_bytes
        ):
            source, name = evidence.source(holder.site), holder.name.rpartition(".")[2]
            yield Problem(
                site=holder.site,
                title=f"`{holder.name}` holds {in_words(holder.bytes)} of data",
                evidence=[f"It has the shape {holder.shape} and the type {holder.dtype}."],
                cost=Cost(bytes=holder.bytes),
                fix=partial(_slim, evidence, source, name, holder.bytes),
                advice="Keep the data in its narrowest type or on disk, and make each sample when it is fetched.",
            )


def _slim(evidence: Evidence, near: Source, name: str, size: int) -> Fix:
    if stacks := _windows.stacks_behind(evidence, name):
        return _windows.as_view(stacks, size)
    found = [
        (source, each)
        for source in evidence.project.sources()
        for each in (*source.assignments(f"self.{name}"), *(source.assignments(name) if source is near else ()))
    ]
    if len(found) != 1 or not isinstance(made := found[0][1], cst.Assign) or len(made.targets) != 1:
        raise Declined(f"`{name}` is not made by one assignment")
    source = found[0][0]
    base, change = _convert_late(evidence, source, made)
    return Fix(
        title="Convert each batch when it is fetched",
        effect="exact",
        edits=change,
        relief=Relief(data_bytes=round(NARROWED_SHARE * size)),
        assumes=[
            *(NotChangedInPlace(Place(source, node)) for node in (base, made.value)),
            NeverUses((".tensors",), "would give the data as it was before its conversion"),
        ],
    )


def _convert_late(evidence: Evidence, source: Source, made: cst.Assign) -> tuple[cst.BaseExpression, list[Edit]]:
    node, narrow = made.value, None
    while narrow is None:
        if isinstance(node, cst.BinaryOperation) and variables.number(source, node.right) is not None:
            node = node.left
        elif isinstance(node, cst.Call) and method_name(node) in WIDENING:
            narrow = receiver(node)
        elif isinstance(node, cst.Call) and method_name(node) in SCALING and _has_only_numbers(source, node):
            node = receiver(node)
        else:
            raise Declined("it is neither a stack of windows nor a conversion of narrower data")
    (start, end), (inner_start, inner_end) = source.span(made.value), source.span(narrow)
    before, after = source.text[start:inner_start], source.text[inner_end:end]
    if narrow.lpar or "\n" in before + after:
        raise Declined("the conversion is not written in one line")
    target = made.targets[0].target
    name, change = source.code(target), edits.replace(source, made.value, source.code(narrow))
    word = name.rpartition(".")[2]
    mentions = [each for each in source.mentions(name) if each is not target]
    named = [
        each
        for file in evidence.project.sources()
        for each in file.find(cst.Attribute)
        if each.attr.value == word and not (file.qualified(each) or "").startswith("torch.")
    ]
    imported = any(word in file.imports for file in evidence.project.sources())
    if imported or any(each is not target and each not in mentions for each in named):
        raise Declined(f"`{word}` may be read under another name")
    if sum(isinstance(use, cst.Arg) and bool(_tensor_dataset(source, use)) for use in map(source.parent, mentions)) > 1:
        raise Declined(f"`{name}` is given to several datasets")
    for mention in mentions:
        use = source.parent(mention)
        if isinstance(use, cst.Subscript) and use.value is mention and not source.is_written(use):
            is_alone = isinstance(source.parent(use), cst.Arg | cst.Element | cst.Assign | cst.Return)
            is_tight = is_alone or isinstance(made.value, cst.Call)
            change += edits.surround(source, use, "(" * (not is_tight) + before, after + ")" * (not is_tight))
        elif isinstance(use, cst.Arg) and (dataset := _tensor_dataset(source, use)):
            subclass, position = source.unused_name("ConvertingDataset"), list(dataset.args).index(use)
            code = CONVERTING.format(
                name=subclass, base=source.code(dataset.func), position=position, before=before, after=after
            )
            change += [*edits.define_before(source, dataset, code), *edits.replace(source, dataset.func, subclass)]
        elif not _asks_for_its_size(source, use):
            raise Declined(f"{source.site(mention)} uses `{name}` whole")
    return narrow, change


def _tensor_dataset(source: Source, use: cst.Arg) -> cst.Call | None:
    call = source.parent(use)
    if not isinstance(call, cst.Call) or any(arg.star for arg in call.args):
        return None
    return call if source.qualified(call.func) == "torch.utils.data.TensorDataset" else None


def _has_only_numbers(source: Source, call: cst.Call) -> bool:
    return all(variables.number(source, arg.value) is not None for arg in call.args)


def _asks_for_its_size(source: Source, use: cst.CSTNode | None) -> bool:
    call = source.parent(use) if isinstance(use, cst.Arg) else None
    is_len = isinstance(call, cst.Call) and source.code(call.func) == "len"
    return is_len or (isinstance(use, cst.Attribute) and use.attr.value in ("shape", "size", "ndim"))
