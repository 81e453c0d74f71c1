"""Moves padding to each batch, in the terms of Hugging Face's tokenizers and `Trainer`."""

import libcst as cst

from advisor.analysis import Place, frameworks
from advisor.engine import Declined, Edit, Evidence
from advisor.patching import Source, argument, edits, literal_key
from advisor_rules.sequences._meanings import meanings
from advisor_rules.sequences._positions import Padded
from advisor_rules.sequences._trainer import beside, trainer_call
from advisor_rules.sequences._trimming import LAST_COLUMN, require_cuttable

PADDING_COLLATORS = ("DataCollatorWithPadding", "DataCollatorForSeq2Seq", "DataCollatorForTokenClassification")
PLAIN_COLLATORS = ("default_data_collator", "DefaultDataCollator")
CUTTING_COLLATOR = '''\
def {name}({parameters}):
    """Collate a batch, without the columns that hold only padding."""
    batch = {collate}(features)
    longest = {longest}
    for key in batch.keys() & {{{keys}}}:
        batch[key] = batch[key][:, :longest].contiguous()
    return batch'''


def padding_to_the_limit(evidence: Evidence) -> list[Place]:
    """The calls of a tokenizer that ran with `padding="max_length"`."""
    return [
        Place(source, call)
        for source in evidence.project.sources()
        for call in source.find(cst.Call)
        if (given := argument(call, "padding"))
        and evidence.ran(source.file, source.lines(call))
        and any(literal_key(each.node) == "max_length" for each in meanings(evidence, source, given.value))
    ]


def pad_each_batch(evidence: Evidence, padded: Padded) -> list[Edit]:
    """Nothing, where the step has to cut the batch itself."""
    calls = padding_to_the_limit(evidence)
    if calls and all(_sees_a_whole_batch(evidence, at, padded) for at in calls):
        return [edit for at in calls for edit in _set_longest(at)]
    if not frameworks.named(evidence, "transformers"):
        return []
    source, trainer = trainer_call(evidence)
    return _pad_in_collator(evidence, source, trainer, calls) or _cut_in_collator(source, trainer, padded)


def _call(at: Place) -> cst.Call:
    return cst.ensure_type(at.node, cst.Call)


def _set_longest(at: Place) -> list[Edit]:
    return edits.set_keyword(at.source, _call(at), "padding", at.source.quoted("longest"))


def _sees_a_whole_batch(evidence: Evidence, at: Place, padded: Padded) -> bool:
    """It makes tensors once for each batch: in a collator, or in the step."""
    source, program = at.source, evidence.program
    if not argument(_call(at), "return_tensors") or isinstance(source.parent(at.node), cst.BaseComp):
        return False
    function = source.enclosing(at.node, cst.FunctionDef, cst.Lambda)
    steps = [source.statement_at(site.line) for site in padded.stack if site.file == source.file]
    loops = source.loops_around(at.node)
    if loops:
        return any(source.loops_around(step)[:1] == loops[:1] for step in steps)
    given = (each for keyword in ("collate_fn", "data_collator") for each in program.given(keyword))
    collators = {part.node for each in given for thing in program.things(each.node) for part in thing.lineage}
    is_call_method = isinstance(function, cst.FunctionDef) and function.name.value == "__call__"
    return function is not None and (source.scope(function) if is_call_method else function) in collators


def _pad_in_collator(evidence: Evidence, source: Source, trainer: cst.Call, calls: list[Place]) -> list[Edit]:
    """Rows of different lengths suit no other reader of the dataset, so the `Trainer` has to be the only one."""
    program = evidence.program
    readers = [call for call in program.library_calls if call.name.endswith(("DataLoader", "Trainer"))]
    if not calls or not all(_is_mapped_as_it_is(evidence, at) for at in calls):
        return []
    if any(call.node is not trainer for call in readers) or any(arg.star for arg in trainer.args):
        return []
    if program.switched_on("group_by_length") or program.strings("group_by_length"):
        return []  # the samples would come in another order
    removals = []
    for at in calls:
        removals += edits.remove_argument(
            at.source, _call(at), cst.ensure_type(argument(_call(at), "padding"), cst.Arg)
        )
    given = argument(trainer, "data_collator", 2)
    if not given and (argument(trainer, "processing_class") or argument(trainer, "tokenizer")):
        return removals
    kind = _collator_kind(evidence, source, given.value) if given else PLAIN_COLLATORS[0]
    if kind in PADDING_COLLATORS:
        return removals
    tokenizer = calls[0].source.code(_call(calls[0]).func)
    if kind not in PLAIN_COLLATORS or calls[0].source is not source:
        return []
    if program.named(Place(source, source.statement(trainer)), tokenizer) != program.things(_call(calls[0]).func):
        return []
    collator, imports = beside(source, "DataCollatorWithPadding")
    return [*removals, *imports, *edits.set_keyword(source, trainer, "data_collator", f"{collator}({tokenizer})", 2)]


def _is_mapped_as_it_is(evidence: Evidence, at: Place) -> bool:
    """Its result goes straight into `Dataset.map`, so no label was lined up with the padded rows."""
    source, call = at.source, _call(at)
    function = source.enclosing(call, cst.FunctionDef, cst.Lambda)
    if not isinstance(source.parent(call), cst.Return | cst.Lambda) or len(call.args) < 2:
        return False
    if any(argument(call, name) for name in ("return_tensors", "text_target", "return_offsets_mapping")):
        return False
    mapped = (argument(each, "function", 0) for other in evidence.project.sources() for each in other.calls_to(".map"))
    return any(thing.node is function for arg in mapped if arg for thing in evidence.program.things(arg.value))


def _collator_kind(evidence: Evidence, source: Source, node: cst.BaseExpression) -> str | None:
    """The name of Hugging Face's collator, unless it is told how to pad."""
    kinds = set()
    for each in meanings(evidence, source, node):
        made = each.node if isinstance(each.node, cst.Call) else None
        name = each.source.qualified(made.func if made else each.node) or ""
        if made and (argument(made, "padding") or argument(made, "max_length")):
            return None
        if made or name.startswith("transformers."):
            kinds.add(name.rpartition(".")[2] if name.startswith("transformers.") else "")
    return kinds.pop() if len(kinds) == 1 else None


def _cut_in_collator(source: Source, trainer: cst.Call, padded: Padded) -> list[Edit]:
    require_cuttable(padded)
    if not padded.name.endswith("attention_mask"):
        raise Declined("the batches have no `attention_mask` that says where their rows end")
    if any(arg.star for arg in trainer.args):
        raise Declined(f"the `Trainer` at {source.site(trainer)} may get its collator through `**`")
    name, given = source.unused_name("collate_without_padding"), argument(trainer, "data_collator", 2)
    tokenizer = argument(trainer, "processing_class") or argument(trainer, "tokenizer")
    if given or tokenizer:
        collate, parameters = "collate", "collate, features"
        bind, imports = edits.reference(source, "functools.partial")
        if given:
            use = edits.surround(source, given.value, f"{bind}({name}, ", ")")
        else:
            default, more = beside(source, "DataCollatorWithPadding")
            code = f"{bind}({name}, {default}({source.code(cst.ensure_type(tokenizer, cst.Arg).value)}))"
            use = [*more, *edits.set_keyword(source, trainer, "data_collator", code)]
    else:
        (collate, imports), parameters = beside(source, "default_data_collator"), "features"
        use = edits.set_keyword(source, trainer, "data_collator", name)
    code = CUTTING_COLLATOR.format(
        name=name,
        parameters=parameters,
        collate=collate,
        longest=LAST_COLUMN.format(real=f"batch[{source.quoted(padded.name)}]", across=0),
        keys=", ".join(map(source.quoted, padded.keys)),
    )
    return [*imports, *edits.define_before(source, trainer, code), *use]
