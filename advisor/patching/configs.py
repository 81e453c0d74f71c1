"""Finds a setting in a JSON, YAML or TOML file, to change it without touching the rest."""

import json
import re
from collections.abc import Iterator

import yaml

from advisor.model.base import Edit


def settings_in(file: str, text: str) -> Iterator[tuple[list[str], object, Edit]]:
    """Each scalar's key path and value, with an empty edit over its span."""
    if file.endswith(".toml"):
        yield from _toml_settings(file, text)
        return
    try:
        # JSON is YAML, once the tabs that may indent it are spaces.
        tree = yaml.compose(text.replace("\t", " ") if file.endswith(".json") else text, yaml.SafeLoader)
    except yaml.YAMLError:
        return
    yield from _yaml_settings(file, tree, [])


def literal(value: object) -> str:
    """A number or truth value as all three formats write it."""
    return json.dumps(value)


def _yaml_settings(file: str, node: yaml.Node | None, path: list[str]) -> Iterator[tuple[list[str], object, Edit]]:
    if isinstance(node, yaml.MappingNode) and len(path) < 16:
        for key, value in node.value:
            yield from _yaml_settings(file, value, [*path, str(key.value)])
    elif isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":bool", ":float")) and not node.style:
        end = node.end_mark.index  # the start may hold an anchor
        yield path, yaml.safe_load(node.value), Edit(file=file, start=end - len(node.value), end=end, text="")


def _toml_settings(file: str, text: str) -> Iterator[tuple[list[str], object, Edit]]:
    table: list[str] = []
    pattern = r"^[ \t]*\[([\w. -]+)\]|(?:^|[{,])[ \t]*([\w.-]+)[ \t]*=[ \t]*(true|false|0|-?[1-9]\d*)(?![\w.:-])"
    for match in re.finditer(pattern, text, re.MULTILINE):
        if match[1]:
            table = [part.strip() for part in match[1].split(".")]
        else:
            span = Edit(file=file, start=match.start(3), end=match.end(3), text="")
            yield [*table, *match[2].split(".")], json.loads(match[3]), span
