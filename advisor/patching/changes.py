"""A change to files and to the command line, and a place where one can be made."""

from dataclasses import dataclass, field

from advisor.model.base import Edit
from advisor.patching import configs
from advisor.patching.project import is_python


@dataclass(frozen=True)
class Rewrite:
    """Edits to files, and options to change on the command line."""

    edits: list[Edit] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)

    def __add__(self, other: "Rewrite") -> "Rewrite":
        return Rewrite([*self.edits, *(e for e in other.edits if e not in self.edits)], self.options | other.options)


@dataclass(frozen=True)
class Origin:
    """Where a value is set: a span of a file, or an option given on the command line."""

    span: Edit | None = None
    flag: str | None = None
    names: tuple[str, ...] = ()
    """The variables, attributes and keys through which it travels."""

    def set_to(self, value: configs.Scalar) -> Rewrite:
        if self.flag:
            return Rewrite(options={self.flag: str(value)})
        assert self.span
        text = repr(value) if is_python(self.span.file) else configs.literal(value)
        return Rewrite([self.span.model_copy(update={"text": text})])

    def through(self, name: str) -> "Origin":
        return Origin(self.span, self.flag, (name, *self.names))
