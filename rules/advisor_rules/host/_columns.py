"""The value of an expression over all iterations of a loop, as the code of one tensor."""

import ast
from dataclasses import dataclass, replace

CASTS = {"int": "long()", "float": "float()", "bool": "bool()"}
ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)


@dataclass(frozen=True)
class Column:
    """The values that an expression takes over all iterations, as the code of one tensor."""

    code: str
    depth: int = 0
    """How many nested loops it varies with. 0 is a value that stays the same."""
    kind: str | None = None
    """`bool`, `int` or `float`, where known."""
    python: str | None = None
    """The Python type that the loop had it as. None for a tensor."""

    @property
    def tight(self) -> str:
        is_atom = isinstance(ast.parse(f"({self.code})", mode="eval").body, ATOMS)
        return self.code if is_atom else f"({self.code})"

    def then(self, method: str) -> "Column":
        return replace(self, code=f"{self.tight}.{method}")

    def typed(self) -> "Column":
        """As a tensor of the type that Python saw."""
        needs_cast = self.python and self.kind != self.python
        return replace(self.then(CASTS[self.python or ""]), kind=self.python) if needs_cast else self

    def where(self, mask: "Column | None") -> "Column":
        if mask:
            return replace(self, code=f"{self.tight}[{mask.code}]")
        return self.then("flatten()") if self.depth > 1 else self


def both(mask: Column | None, condition: Column) -> Column:
    return replace(condition, code=f"{mask.tight} & {condition.tight}") if mask else condition


def negated(condition: Column) -> Column:
    tree = ast.parse(f"({condition.code})", mode="eval").body
    if isinstance(tree, ast.Compare) and isinstance(tree.ops[0], ast.Eq | ast.NotEq):
        tree.ops = [ast.NotEq() if isinstance(tree.ops[0], ast.Eq) else ast.Eq()]
        return replace(condition, code=ast.unparse(tree))
    return replace(condition, code=f"~{condition.tight}")
