"""The edits that fixes are made of. Each takes LibCST nodes and touches only the text that it must.

New code is written with newlines and four-space indents, and takes on the file's own.
"""

import re
import sys

import libcst as cst

from advisor.model.base import Edit
from advisor.patching.source import Declined, Source, Statement, argument

ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.List, cst.ListComp, cst.Dict)


def splice(source: Source, start: int, end: int, text: str) -> list[Edit]:
    return [Edit(file=source.file, start=start, end=end, text=text.replace("\n", source.module.default_newline))]


def replace(source: Source, node: cst.CSTNode, code: str) -> list[Edit]:
    return splice(source, *source.span(node), code)


def surround(source: Source, node: cst.CSTNode, before: str, after: str) -> list[Edit]:
    """Put code on both sides of an expression. Other fixes may still edit its inside."""
    start, end = source.span(node)
    return [*(splice(source, start, start, before) if before else []), *splice(source, end, end, after)]


def call_method(source: Source, node: cst.BaseExpression, call: str) -> list[Edit]:
    """Append a method call such as `detach()`."""
    if isinstance(node, ATOMS):
        return surround(source, node, "", f".{call}")
    return surround(source, node.rpar[-1], "", f".{call}") if node.rpar else surround(source, node, "(", f").{call}")


def operand(source: Source, node: cst.BaseExpression) -> str:
    """The node's code, in parentheses unless it binds tightly."""
    return source.code(node) if isinstance(node, ATOMS) else f"({source.code(node)})"


def set_keyword(source: Source, call: cst.Call, keyword: str, code: str, position: int | None = None) -> list[Edit]:
    if given := argument(call, keyword, position):
        return replace(source, given.value, code)
    if not call.args:
        closing = source.span(call)[1] - 1
        return splice(source, closing, closing, f"{keyword}={code}")
    spread = next((arg for arg in call.args if arg.star == "**"), None)
    if spread:
        start = source.span(spread)[0]
        return splice(source, start, start, f"{keyword}={code},{_separator(source, spread)}")
    last = call.args[-1]
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        return surround(source, last.value, "(", f"), {keyword}={code}")
    return append_item(source, last, f"{keyword}={code}")


def append_item(source: Source, last: cst.Arg | cst.BaseDictElement, code: str) -> list[Edit]:
    """Add an argument or dictionary entry after the last one, on its own line if that one has."""
    end = source.span(last.value.rpar[-1] if last.value.rpar else last.value)[1]
    return splice(source, end, end, f",{_separator(source, last)}{code}")


def _separator(source: Source, item: cst.CSTNode) -> str:
    line, (start, end) = source.lines(item).start, source.span(item)
    alone = not source.text[source.line_start(line) : start].strip()
    alone &= re.match(r"\s*[,)}]*\s*$", source.text[end : source.line_start(source.lines(item).stop)]) is not None
    return "\n" + source.indent(item) if alone else " "


def remove_argument(source: Source, call: cst.Call, arg: cst.Arg) -> list[Edit]:
    index = call.args.index(arg)
    start, end = source.span(arg)
    if index + 1 < len(call.args):
        return splice(source, start, source.span(call.args[index + 1])[0], "")
    if index:
        return splice(source, source.span(call.args[index - 1])[1], end, "")
    return splice(source, start, source.span(arg.comma)[1] if isinstance(arg.comma, cst.Comma) else end, "")


def insert_before(source: Source, statement: Statement, code: str) -> list[Edit]:
    """Insert above a statement, and above the comment and decorators that belong to it."""
    start = source.line_start(_first_line(source, statement))
    return splice(source, start, start, _indented(source, code, source.indent(statement)))


def insert_after(source: Source, statement: Statement, code: str) -> list[Edit]:
    end = source.line_start(source.lines(statement).stop)
    text = _indented(source, code, source.indent(statement))
    return splice(source, end, end, text if source.text[end - 1] in "\r\n" else "\n" + text.removesuffix("\n"))


def replace_statements(source: Source, first: Statement, last: Statement, code: str) -> list[Edit]:
    start, end = source.line_start(source.lines(first).start), source.line_start(source.lines(last).stop)
    text = _indented(source, code, source.indent(first)) if code else ""
    return splice(source, start, end, text if source.text[end - 1] in "\r\n" else text.removesuffix("\n"))


def remove_statements(source: Source, statements: list[Statement]) -> list[Edit]:
    """Remove statements, and a plain `if` that is left with nothing to do."""
    edits: list[Edit] = []
    for statement in statements:
        if isinstance(statement, cst.SimpleStatementLine) and len(statement.body) > 1:
            raise Declined(f"{source.site(statement)} shares its line with another statement")
        siblings = source.siblings(statement)
        emptied = all(sibling in statements for sibling in siblings)
        owner = source.parent(source.parent(statement) or statement)
        if emptied and _is_plain_if(source, owner):
            edits += remove_statements(source, [source.statement(owner or statement)])
        else:
            edits += replace_statements(source, statement, statement, "pass" * (emptied and statement is siblings[0]))
    return list(dict.fromkeys(edits))


def _is_plain_if(source: Source, node: cst.CSTNode | None) -> bool:
    if not isinstance(node, cst.If) or node.orelse or source.statement(node) is not node:
        return False
    calls = (source.qualified(call.func) or "" for call in source.find(cst.Call, node.test))
    return all(name.endswith("is_available") for name in calls) and not source.find(cst.NamedExpr, node.test)


def wrap_in_with(source: Source, first: Statement, last: Statement, context: str) -> list[Edit]:
    """Put a run of statements of one block under `with context:`."""
    start, end = source.line_start(source.lines(first).start), source.line_start(source.lines(last).stop)
    strings = (*source.find(cst.SimpleString), *source.find(cst.FormattedString))
    if any(start <= source.span(string)[0] < end and len(source.lines(string)) > 1 for string in strings):
        raise Declined(f"indenting {source.site(first)} would change a string that spans lines")
    header = f"{source.indent(first)}with {context}:{source.module.default_newline}"
    return [
        Edit(file=source.file, start=start, end=start, text=header, kind="indent"),
        Edit(file=source.file, start=end, end=end, text=source.module.default_indent, kind="dedent"),
    ]


def decorate(source: Source, function: cst.FunctionDef, decorator: str) -> list[Edit]:
    start = source.line_start(source.lines(function.name).start)
    return splice(source, start, start, f"{source.indent(function.name)}@{decorator}\n")


def reference(source: Source, name: str) -> tuple[str, list[Edit]]:
    """How the file spells a dotted name such as `torch.nn.functional.gelu`, and the import that it lacks."""
    usable = {alias: full for alias, full in source.imports.items() if _imported_at_top(source, alias)}
    known = [(alias, full) for alias, full in usable.items() if f"{name}.".startswith(f"{full}.")]
    if known:
        alias, full = max(known, key=lambda pair: len(pair[1]))
        return alias + name.removeprefix(full), []
    package = name.partition(".")[0]
    if any(source.is_written(node) for node in source.mentions(package)):
        raise Declined(f"{source.file} uses the name `{package}` for something else")
    return name, _add_import(source, package)


def after_imports(source: Source, code: str) -> list[Edit]:
    """Put set-up code, as a paragraph of its own, below the imports at the top of the file."""
    imports = _top_imports(source)
    if not imports:
        raise Declined(f"{source.file} has no imports at its top to put this below")
    return insert_after(source, imports[-1], f"\n{code}")


def define_before(source: Source, node: cst.CSTNode, code: str) -> list[Edit]:
    """Add a top-level function or class above the top-level statement that holds the node."""
    top = next(each for each in (node, *source.ancestors(node)) if source.parent(each) is source.module)
    body = source.siblings(source.statement(top))
    index = body.index(source.statement(top))
    while index and not _starts_paragraph(source, body[index]):
        index -= 1
    last_import = max((body.index(each) for each in _top_imports(source)), default=-1)
    statement = body[min(max(index, last_import + 1), body.index(source.statement(top)))]
    line = _first_line(source, statement)
    blank_lines = sum(line > back and not source.line_text(line - back).strip() for back in (1, 2))
    return insert_before(source, statement, "\n" * (2 - blank_lines) + code + "\n\n")


def _starts_paragraph(source: Source, statement: Statement) -> bool:
    line = _first_line(source, statement)
    return line == 1 or not source.line_text(line - 1).strip()


def _first_line(source: Source, statement: Statement) -> int:
    decorators = getattr(statement, "decorators", ())
    line = source.lines(decorators[0] if decorators else statement).start
    for leading in reversed(statement.leading_lines):
        if not leading.comment:
            break
        line -= 1
    return line


def _top_imports(source: Source) -> list[Statement]:
    imports: list[Statement] = []
    for statement in source.module.body:
        if isinstance(statement, cst.FunctionDef | cst.ClassDef | cst.For | cst.While | cst.With):
            break
        if isinstance(statement, cst.SimpleStatementLine) and isinstance(
            statement.body[0], cst.Import | cst.ImportFrom
        ):
            imports.append(statement)
    return imports


def _imported_at_top(source: Source, alias: str) -> bool:
    aliases = (a for statement in _top_imports(source) for a in source.find(cst.ImportAlias, statement))
    return any((each.evaluated_alias or each.evaluated_name.partition(".")[0]) == alias for each in aliases)


def _add_import(source: Source, package: str) -> list[Edit]:
    """In alphabetical order among the imports of its kind: the standard library's, or the others."""
    imports = {statement: source.code(statement).split()[1].partition(".")[0] for statement in _top_imports(source)}
    imports = {statement: name for statement, name in imports.items() if name != "__future__"}
    if not imports:
        raise Declined(f"{source.file} has no imports at its top to add `{package}` to")
    standard = package in sys.stdlib_module_names
    peers = [statement for statement, name in imports.items() if (name in sys.stdlib_module_names) == standard]
    later = [each for each in peers if imports[each] >= package or source.code(each).startswith("from")]
    if later:
        added = insert_before(source, later[0], f"import {package}")
    elif peers or not standard:
        added = insert_after(source, (peers or list(imports))[-1], f"import {package}")
    else:
        first = next(iter(imports))
        added = [*insert_before(source, first, f"import {package}"), *insert_before(source, first, "")]
    return [edit.model_copy(update={"kind": "import"}) for edit in added]


def _indented(source: Source, code: str, indent: str) -> str:
    def own_indent(line: str) -> str:
        return re.sub(r"^( {4})+", lambda match: source.module.default_indent * (len(match[0]) // 4), line)

    return "".join(f"{indent}{own_indent(line)}\n" if line else "\n" for line in code.split("\n"))
