"""Hydra's composed configuration: which file or override sets each key, and how to change one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from advisor.model.recording import HydraLayer
from advisor.patching import configs
from advisor.patching.changes import Origin, Rewrite
from advisor.patching.project import Project
from advisor.patching.source import Declined

INTERPOLATION = re.compile(r"\$\{(\.*)([\w.]+)\}")


@dataclass(frozen=True)
class Entry:
    value: object
    origin: Origin


class HydraConfig:
    def __init__(self, project: Project, layers: Sequence[HydraLayer], arguments: Sequence[str]) -> None:
        self.project = project
        self.entries: dict[str, Entry] = {}
        self._homes: dict[str, tuple[str, list[str]]] = {}
        """For each node: the file, and the path in it, where a new key belongs."""
        for layer in layers:
            self._merge(layer)
        for word in arguments if layers else ():
            flag, equals, text = word.partition("=")
            if equals and not flag.startswith(("-", "~")):
                self.entries[flag.lstrip("+")] = Entry(configs.parsed(text), Origin(flag=flag))

    def _merge(self, layer: HydraLayer) -> None:
        name = "/" + layer.name.removesuffix(".yaml") + ".yaml"
        file = min((file for file in self.project.configs() if f"/{file}".endswith(name)), key=len, default=None)
        for path, value, span in configs.scalars_in(file, self.project.text(file)) if file else ():
            node = _joined(layer.package, *path[:-1])
            self.entries[_joined(node, path[-1])] = Entry(value, Origin(span))
            if node not in self._homes or path[-1] == "_target_":
                self._homes[node] = span.file, path[:-1]

    def origin(self, key: str, value: object) -> Origin | None:
        """Where the key is set, beyond any interpolations, provided that it is set to `value`."""
        entry = self.entries.get(self._chain(key)[-1])
        return entry.origin if entry and entry.value == value and type(entry.value) is type(value) else None

    def origin_named(self, code: str, name: str, value: object) -> Origin | None:
        """The origin of what code such as `cfg.data.workers` reads. `name` is its last key."""
        found = {key: self.origin(key, value) for key in self.entries if key.rpartition(".")[2] == name}
        best = {found[key] for key in _closest(code, [key for key in found if found[key]])}
        return best.pop() if len(best) == 1 else None

    def node_named(self, code: str) -> str | None:
        """The node that code such as `cfg.data.loader` stands for."""
        best = _closest(code, [node for node in self._homes if _shared_tail(code, node)])
        return best[0] if len(best) == 1 else None

    def nodes_building(self, name: str) -> list[str]:
        """Those whose `_target_` is a class or function of this name."""
        targets = {node: self.entries.get(_joined(node, "_target_")) for node in self._homes}
        return [node for node, target in targets.items() if target and str(target.value).endswith(f".{name}")]

    def partial_of(self, class_name: str) -> str | None:
        """The one node that is a `_partial_` of the class."""
        nodes = [node for node in self.nodes_building(class_name) if self.origin_in(node, "_partial_", True)]
        return nodes[0] if len(nodes) == 1 else None

    def holds(self, node: str, name: str) -> bool:
        return _joined(node, name) in self.entries

    def origin_in(self, node: str, name: str, value: object) -> Origin | None:
        return self.origin(_joined(node, name), value)

    def assign(self, node: str, name: str, value: configs.Scalar) -> Rewrite:
        """Change this key and no other: in its YAML where that is possible, and else by an override."""
        key = _joined(node, name)
        if follower := next((other for other in self.entries if key in self._chain(other)[1:]), None):
            raise Declined(f"`{follower}` takes its value from `{key}`, and would change with it")
        if entry := self.entries.get(key):
            if sum(other.origin == entry.origin for other in self.entries.values()) == 1:
                return entry.origin.set_to(value)
        elif (home := self._homes.get(node)) and list(self._homes.values()).count(home) == 1:
            target = self.entries.get(_joined(node, "_target_"))
            added = configs.addition(home[0], self.project.text(home[0]), [*home[1], name], value)
            if added and not (target and target.origin.flag):
                return Rewrite([added])
        return Origin(flag=key if entry else f"++{key}").set_to(value)

    def _chain(self, key: str) -> list[str]:
        """The key, then each key that it is interpolated from."""
        chain = [key]
        while (entry := self.entries.get(chain[-1])) and (match := INTERPOLATION.fullmatch(str(entry.value))):
            base = chain[-1].split(".")[: -len(match[1])] if match[1] else []
            if (source := _joined(*base, match[2])) in chain:
                break
            chain.append(source)
        return chain


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _shared_tail(code: str, key: str) -> int:
    pairs = zip(reversed(re.findall(r"\w+", code)), reversed(key.split(".")), strict=False)
    matches = [word == part for word, part in pairs]
    return matches.index(False) if False in matches else len(matches)


def _closest(code: str, keys: list[str]) -> list[str]:
    """Those that end most like the code. One that the code spells in full beats a longer one."""
    scores = {key: (tail := _shared_tail(code, key), tail > key.count(".")) for key in keys}
    return [key for key in keys if scores[key] == max(scores.values())]
