"""The code that `frozen-features` writes: a function that keeps features, and the loop and `forward` that use it."""

import libcst as cst

from advisor.engine import Declined, Edit
from advisor.model.samples import FrozenPart
from advisor.patching import Source, edits
from advisor_rules.data._feature_moves import Extraction

NAME, ONLY = "cached_features", "only_features"
CACHE = '''def {name}(loader, model, encode, most_bytes={most_bytes}):
    """Gives `encode(batch)` for the loader's batches in their usual order, but encodes each sample only once.

    It encodes every batch anew while `model` is not frozen, or if the results would not fit in `most_bytes`.
    """
    kept, key = vars(loader).setdefault("kept_features", {{}}), (model, encode.__code__)
    if {thawed}:
        kept.pop(key, None)
    elif key not in kept:
        options = dict(num_workers=loader.num_workers, collate_fn=loader.collate_fn, generator={Generator}())
        parts, batches = [], {DataLoader}(loader.dataset, loader.batch_size, **options)
        for encoded in map(encode, batches):
            if len(batches) * sum(column.nbytes for column in encoded) > most_bytes:
                parts = []
                break
            parts.append([column.detach().clone() for column in encoded])
        kept[key] = [{cat}(column) for column in zip(*parts)]
    columns = kept.get(key)
    if not columns or any(len(column) != len(loader.dataset) for column in columns):
        return map(encode, loader)
    return {DataLoader}(
        range(len(loader.dataset)),
        batch_sampler=loader.batch_sampler,
        generator=loader.generator,
        collate_fn=lambda rows: [column[rows] for column in columns],
    )'''
REFERENCES = ("torch.utils.data.DataLoader", "torch.Generator", "torch.cat")


def definition(source: Source, user: cst.CSTNode, parts: list[FrozenPart], mebibytes: int) -> list[Edit]:
    """Its tests of the model are those that held in every call that was seen."""
    words, imports = {"name": source.unused_name(NAME), "most_bytes": f"{mebibytes} * 2**20"}, []
    for full in REFERENCES:
        words[full.rpartition(".")[2]], needed = edits.reference(source, full)
        imports += needed
    training = "any(layer.training for layer in model.modules())"
    if not all(each.in_eval_mode for each in parts):
        training = (
            'any(m.training and ("Drop" in str(type(m)) or "BatchNorm" in str(type(m))) for m in model.modules())'
        )
    thawed = " or any(p.requires_grad for p in model.parameters())" * (not any(each.needs_grad for each in parts))
    return [*imports, *edits.define_before(source, user, CACHE.format(**words, thawed=training + thawed))]


def cached_loop(
    moves: Extraction, batch: cst.BaseExpression, loader: cst.BaseExpression, model: str, function: str
) -> list[Edit]:
    """Puts the slice into a function, and has the loop receive what that returns."""
    source, loop = moves.cut.source, cst.ensure_type(moves.cut.block, cst.For)
    receiving = _receive(moves, loop, batch)
    is_named = isinstance(batch, cst.Name)
    parameter = source.code(batch) if is_named else "batch" + "_" * source.has_name("batch", within=loop)
    lines = [f"def {function}({parameter}):", *[f"    {source.code(batch)} = {parameter}"] * (not is_named)]
    lines.append(moves.code(f"return {_listed(list(moves.outputs.values()))}"))
    first = min(loop, source.statement(loader), key=source.span)
    above = source.line_text(max(1, source.lines(first).start - 1)).strip()
    before = "\n" * bool(above and not above.endswith(":"))
    return [
        *edits.insert_before(source, first, before + "\n".join(lines) + "\n"),
        *edits.surround(source, loader, f"{source.unused_name(NAME)}(", f", {model}, {function})"),
        *receiving,
        *moves.removals(),
        *moves.changes,
    ]


def _receive(moves: Extraction, loop: cst.For, batch: cst.BaseExpression) -> list[Edit]:
    """The loop keeps its last variable, by which the timing runs know it."""
    source, outputs, last = moves.cut.source, moves.outputs, moves.cut.given[-1]
    if last in outputs or (last == "_" and isinstance(batch, cst.Tuple)):
        outputs[last] = outputs.pop(last, last)
        names = _listed(list(outputs))
        return edits.replace(source, batch, names if batch is loop.target or batch.lpar else f"({names})")
    if not isinstance(batch, cst.Name):
        raise Declined(f"the loop's last variable, `{last}`, would no longer be needed")
    return edits.insert_before(source, source.statement(loop.body.body[0]), f"{_listed(list(outputs))} = {last}")


def _listed(parts: list[str]) -> str:
    return ", ".join(parts) if len(parts) > 1 else f"({parts[0]},)"


def split_forward(moves: Extraction) -> tuple[str, list[Edit]]:
    """Lets `forward` stop at its features, or start from them. Returns the keyword that takes them."""
    cut, source = moves.cut, moves.cut.source
    function = cst.ensure_type(cut.block, cst.FunctionDef)
    if len(moves.outputs) > 1:
        raise Declined(f"the rest of `forward` needs more than the frozen features: {', '.join(moves.outputs)}")
    ((name, code),) = moves.outputs.items()
    keyword = "features" if name in cut.given else name
    if source.has_name(ONLY, within=function) or (keyword != name and source.mentions(keyword, function)):
        raise Declined("`forward` already uses the names that its new keywords would have")
    block = [f"if {keyword} is None:", moves.code(f"{keyword} = {code}" if code != keyword else None)]
    block += [f"if {ONLY}:", f"    return {keyword}", *[f"{name} = {keyword}"] * (keyword != name)]
    last = function.params.params[-1]
    first = function.body.body[function.get_docstring() is not None]
    return keyword, [
        *edits.surround(source, last.default or last.annotation or last.name, "", f", {keyword}=None, {ONLY}=False"),
        *edits.insert_before(source, source.statement(first), "\n".join(block)),
        *moves.removals(),
        *moves.changes,
    ]


def call_in_two(moves: Extraction, keyword: str) -> None:
    """The slice asks the model for its features only, and the loop gives it those in place of its inputs."""
    source, call = moves.cut.source, moves.cut.call
    if any(each.star for each in call.args):
        raise Declined(f"the model's inputs at {source.site(call)} are not named one by one")
    model, name = source.code(call.func), next(iter(moves.outputs))
    keywords = [f"{each.keyword.value}=" if each.keyword else "" for each in call.args]
    given = ", ".join(word + source.code(each.value) for word, each in zip(keywords, call.args, strict=True))
    moves.outputs[name] = f"{model}({given}, {ONLY}=True)"
    nothing = ", ".join(f"{word}None" for word in keywords)
    moves.changes[:1] = edits.replace(source, call, f"{model}({nothing}, {keyword}={name})")
