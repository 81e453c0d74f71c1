"""The options that the script declares with argparse, and the values that the command gives them."""

from typing import Any

from ...model.recording import Option
from ..collector import Collector
from ..hooks.imports import wrap


class Options(Collector[list[Option]]):
    name = "options"

    def start(self) -> None:
        self._declared: dict[int, tuple[Any, Option]] = {}
        self.when_imported("argparse", self._install)

    def result(self) -> list[Option]:
        return [option for _, option in self._declared.values()]

    def _install(self, argparse: Any) -> None:
        @wrap(argparse._ActionsContainer, "add_argument")
        def _(add: Any, *args: Any, **kwargs: Any) -> Any:
            action = add(*args, **kwargs)
            if self.run.sites.called_by_user():
                option = Option(name=action.dest, flags=action.option_strings, site=self.stack()[0])
                self._declared[id(action)] = action, option
            return action

        @wrap(argparse.ArgumentParser, "_get_values")
        def _(convert: Any, parser: Any, action: Any, words: list[str]) -> Any:
            if id(action) in self._declared:
                self._declared[id(action)][1].given = " ".join(words)
            return convert(parser, action, words)
