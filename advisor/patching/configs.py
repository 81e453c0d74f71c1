"""Finds a setting in a JSON, YAML or TOML file, to change it without touching the rest."""

import json
import re
from collections.abc import Iterator

import yaml

from advisor.model.base import Edit

Scalar = bool | int | str | None


def settings_in(file: str, text: str) -> Iterator[tuple[list[str], object, Edit]]:
    """Each scalar's key path and value, with an empty edit over its span."""
    if file.endswith(".toml"):
        yield from _toml_settings(file, text)
        return
    yield from (setting for setting in scalars_in(file, text) if isinstance(setting[1], int | float))


def scalars_in(file: str, text: str) -> Iterator[tuple[list[str], object, Edit]]:
    """The same for JSON and YAML, with strings and nulls."""
    return _yaml_settings(file, text, _tree(file, text), [])


def addition(file: str, text: str, path: list[str], value: Scalar) -> Edit | None:
    """Add the last key of `path` to the JSON or YAML mapping that the others lead to."""
    node = _tree(file, text)
    for part in path[:-1]:
        entries = node.value if isinstance(node, yaml.MappingNode) else []
        node = next((inner for key, inner in entries if key.value == part), None)
    if not isinstance(node, yaml.MappingNode) or not node.value:
        return None
    scalars = [(key, inner) for key, inner in node.value if isinstance(inner, yaml.ScalarNode)]
    on_one_line = [(key, inner) for key, inner in scalars if key.start_mark.line == inner.end_mark.line]
    if not on_one_line:
        return None
    key, last = on_one_line[-1]
    newline, indent = "\r\n" if "\r\n" in text else "\n", text[: key.start_mark.index].rpartition("\n")[2]
    entry = f"{literal(path[-1]) if key.style else path[-1]}: {literal(value)}"
    if node.flow_style:
        end, added = last.end_mark.index, f",{' ' if indent.strip() else newline + indent}{entry}"
    elif end := text.find("\n", last.end_mark.index) + 1:
        added = f"{indent}{entry}{newline}"
    else:
        end, added = len(text), f"{newline}{indent}{entry}"
    return Edit(file=file, start=end, end=end, text=added)


def parsed(text: str) -> object:
    """A scalar as YAML reads it."""
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        return text


def _tree(file: str, text: str) -> yaml.Node | None:
    try:
        # JSON is YAML, once the tabs that may indent it are spaces.
        tree: yaml.Node | None = yaml.compose(
            text.replace("\t", " ") if file.endswith(".json") else text, yaml.SafeLoader
        )
    except yaml.YAMLError:
        return None
    return tree


def literal(value: object) -> str:
    """A number, string or truth value as all three formats write it."""
    return json.dumps(value)


def _yaml_settings(
    file: str, text: str, node: yaml.Node | None, path: list[str]
) -> Iterator[tuple[list[str], object, Edit]]:
    if isinstance(node, yaml.MappingNode) and len(path) < 16:
        for key, value in node.value:
            yield from _yaml_settings(file, text, value, [*path, str(key.value)])
    elif isinstance(node, yaml.ScalarNode) and path:
        written, end = f"{node.style or ''}{node.value}{node.style or ''}", node.end_mark.index
        start = end - len(written)  # the node's own start may hold an anchor
        if written and text[start:end] == written:
            value = node.value if node.tag.endswith(":str") else parsed(node.value)
            yield path, value, Edit(file=file, start=start, end=end, text="")


def _toml_settings(file: str, text: str) -> Iterator[tuple[list[str], object, Edit]]:
    table: list[str] = []
    pattern = r"^[ \t]*\[([\w. -]+)\]|(?:^|[{,])[ \t]*([\w.-]+)[ \t]*=[ \t]*(true|false|0|-?[1-9]\d*)(?![\w.:-])"
    for match in re.finditer(pattern, text, re.MULTILINE):
        if match[1]:
            table = [part.strip() for part in match[1].split(".")]
        else:
            span = Edit(file=file, start=match.start(3), end=match.end(3), text="")
            yield [*table, *match[2].split(".")], json.loads(match[3]), span
