"""Reads and sets the keywords of a call, wherever they are given: in code, a configuration or the command."""

import ast
from collections.abc import Sequence

import libcst as cst

from advisor.model.base import Site
from advisor.model.recording import Built, Loader, Optimizer
from advisor.patching import configs, edits
from advisor.patching.changes import Origin, Rewrite
from advisor.patching.following import UNKNOWN, Expression, ValueTracer
from advisor.patching.source import Declined, Source, argument, literal_key

__all__ = ["Expression", "Origin", "Origins", "Rewrite"]


class Origins(ValueTracer):
    def keyword(self, stack: Sequence[Site], name: str, position: int | None = None) -> Expression | None:
        """The expression that gave the call at `stack[0]` a keyword, directly or through `**options`."""
        source = self.project.source(stack[0].file)
        call = source.call_at(stack[0])
        if given := argument(call, name, position):
            return Expression(source, given.value, stack[1:])
        spreads = (Expression(source, arg.value, stack[1:]) for arg in call.args if arg.star == "**")
        return next((entry for spread in spreads for entry in self._entries(spread, name, 0)), None)

    def set_keyword(self, stack: Sequence[Site], name: str, code: str, position: int | None = None) -> Rewrite:
        """Give the call a keyword. It must not clash with one that `**options` holds on another machine."""
        source = self.project.source(stack[0].file)
        call = source.call_at(stack[0])
        spreads = [arg for arg in call.args if arg.star == "**"]
        if argument(call, name, position) or not spreads:
            return Rewrite(edits.set_keyword(source, call, name, code, position))
        given = self.keyword(stack, name)
        if given and given.source is source and self._is_only_for(source, spreads[0]):
            return Rewrite(edits.replace(source, given.node, code))
        if not given and not any(self._spelled(other, name) for other in self.project.sources()):
            return Rewrite(edits.set_keyword(source, call, name, code))
        entry = f"{source.quoted(name)}: {code}"
        if given or self.spread_from_a_file(stack, name):
            return Rewrite(edits.surround(source, spreads[-1].value, "{**", f", {entry}}}"))
        literal = self._dictionary_for(source, spreads[0])
        if literal and literal.elements:
            return Rewrite(edits.append_item(source, literal.elements[-1], entry))
        return Rewrite(edits.surround(source, spreads[0].value, f"{{{entry}, **", "}"))

    def is_given(self, built: Built, name: str) -> bool:
        """Whether the script or Hydra passes the keyword at all."""
        node = self.config_node(built)
        return bool(self.keyword(built.stack, name)) or (node is not None and self.hydra.holds(node, name))

    def origin_of(self, built: Built, name: str, value: object, position: int | None = None) -> Origin | None:
        """Where the `value` that the object got for a keyword is set."""
        if built.supply.kind in ("command", "file", "library"):
            return None
        if place := self.keyword(built.stack, name, position if built.supply.kind == "call" else None):
            return self.origin(place, value)
        if (node := self.config_node(built)) is not None:
            return self.hydra.origin_in(node, name, value)
        spread = self.spread_from_a_file(built.stack, name)
        return self._in_configs(self._codes_behind(spread), name, value) if spread else None

    def spread_from_a_file(self, stack: Sequence[Site], name: str) -> Expression | None:
        """The call's `**options`, if they may have the keyword from a settings file of the script's."""
        source = self.project.source(stack[0].file)
        spreads = [
            Expression(source, arg.value, stack[1:]) for arg in source.call_at(stack[0]).args if arg.star == "**"
        ]
        paths = (
            path for file in self.project.configs() for path, *_ in configs.settings_in(file, self.project.text(file))
        )
        return spreads[-1] if spreads and any(path[-1] == name for path in paths) else None

    def _codes_behind(self, place: Expression, depth: int = 3) -> str:
        """The expression with those that define it, whose keys tell one section of a file from another."""
        names = (Expression(place.source, name, place.callers) for name in place.source.find(cst.Name, place.node))
        earlier = (each for part in (place, *names) for each in self.definitions(part)) if depth else ()
        return " ".join([place.source.code(place.node), *(self._codes_behind(each, depth - 1) for each in earlier)])

    def give(self, built: Built, name: str, code: str, position: int | None = None, plain: object = UNKNOWN) -> Rewrite:
        """Pass a keyword in the way that the object gets its others.

        `plain` stands in for `code` that is no literal, where a configuration or the command holds the keyword.
        """
        supply, value = built.supply, _value_of(code) if plain is UNKNOWN else plain
        if supply.kind == "library" or not built.stack:
            raise Declined(f"`{name}` would have to be set in installed code")
        if supply.kind in ("command", "file"):
            if not isinstance(value, configs.Scalar):
                where = "the command" if supply.kind == "command" else supply.key
                raise Declined(f"`{name}` must depend on the machine, as in `{code}`, which {where} cannot say")
            return (
                Origin(flag=supply.key + name).set_to(value)
                if supply.kind == "command"
                else self._in_file(supply.key, name, value)
            )
        position = position if supply.kind == "call" else None
        source = self.project.source(built.stack[0].file)
        call, node = source.call_at(built.stack[0]), self.config_node(built)
        if node is None or argument(call, name, position):
            return self.set_keyword(built.stack, name, code, position)
        if isinstance(value, configs.Scalar):
            return self.hydra.assign(node, name, value)
        if spreads := [arg.value for arg in call.args if arg.star == "**"]:
            return Rewrite(edits.surround(source, spreads[-1], "{**", f", {source.quoted(name)}: {code}}}"))
        if supply.kind == "hydra" and not (
            call.args and self.hydra.node_named(source.code(call.args[0].value)) == node
        ):
            raise Declined(f"`{name}` must depend on the machine, as in `{code}`, which `{node}` cannot say")
        return Rewrite(edits.set_keyword(source, call, name, code))

    def config_node(self, built: Built) -> str | None:
        """The node of Hydra's configuration that gives the keywords: by `instantiate`, `**` or a `_partial_`."""
        if built.supply.kind == "hydra":
            return built.supply.key
        if not self.run.hydra or built.supply.kind != "call" or not built.stack:
            return None
        source = self.project.source(built.stack[0].file)
        call = source.call_at(built.stack[0])
        for spread in (Expression(source, arg.value, built.stack[1:]) for arg in call.args if arg.star == "**"):
            for place in (*self.definitions(spread), spread):
                if node := self.hydra.node_named(place.source.code(place.node)):
                    return node
        class_name = built.type.rpartition(".")[2] if isinstance(built, Loader | Optimizer) else ""
        is_direct = (source.qualified(call.func) or "").endswith(class_name)
        return None if is_direct else self.hydra.partial_of(class_name)

    def _in_file(self, file: str, name: str, value: configs.Scalar) -> Rewrite:
        if file not in self.project.configs():
            raise Declined("the arguments are read from a file that is not the project's")
        text = self.project.text(file)
        for path, _, span in configs.scalars_in(file, text):
            if path == [name]:
                return Origin(span).set_to(value)
        if added := configs.addition(file, text, [name], value):
            return Rewrite([added])
        raise Declined(f"`{name}` cannot be added to {file}")

    def _is_only_for(self, source: Source, spread: cst.Arg) -> bool:
        """Whether no other call takes the same `**options`."""
        same = [arg for arg in source.find(cst.Arg) if arg.star == "**" and source.code(arg) == source.code(spread)]
        is_parameter = any(
            p.name.value == source.code(spread.value) for p in source.find(cst.Param, source.scope(spread))
        )
        return len(same) == 1 and not is_parameter and not source.calls_to(".update", within=source.scope(spread))

    def _dictionary_for(self, source: Source, spread: cst.Arg) -> cst.Dict | None:
        same = [arg for arg in source.find(cst.Arg) if arg.star == "**" and source.code(arg) == source.code(spread)]
        first = next(self.definitions(Expression(source, spread.value)), None)
        is_literal = first and first.source is source and isinstance(first.node, cst.Dict)
        return cst.ensure_type(first.node, cst.Dict) if first and is_literal and len(same) == 1 else None

    def _spelled(self, source: Source, name: str) -> bool:
        """Whether the keyword might travel in a dictionary: it is written somewhere, or a file is read."""
        in_code = source.has_name(name) or any(literal_key(each) == name for each in source.find(cst.SimpleString))
        return in_code or any(name in self.project.text(file) for file in self.project.configs())


def _value_of(code: str) -> object:
    try:
        return ast.literal_eval(code)
    except (ValueError, SyntaxError):
        return UNKNOWN
