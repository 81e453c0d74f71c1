"""Writes the rules' documentation from their docstrings."""

from collections.abc import Collection

from advisor.engine.definition import Rule
from advisor.engine.discovery import all_rules

HEAD = """# Rules

Generated from the rules' docstrings. `advisor explain RULE` prints the same text, and
[the method](method.md#the-gate) defines the classes.

| Rule | What it finds |
| --- | --- |
"""


def catalogue(rules: Collection[Rule]) -> str:
    table = "".join(f"| [`{rule.id}`](#{rule.id}) | {rule.title} |\n" for rule in rules)
    return HEAD + table + "".join(f"\n## {rule.id}\n\n{rule.documentation}\n" for rule in rules)


if __name__ == "__main__":
    print(catalogue(all_rules().values()), end="")
