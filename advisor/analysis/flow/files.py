"""The project's Python files, also those that only an import which did not run would load."""

from contextlib import suppress
from pathlib import PurePosixPath

import libcst as cst

from advisor.patching.project import Project
from advisor.patching.source import Declined, Source


class Files:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.sources = project.sources()
        self._folders = {PurePosixPath(), *(PurePosixPath(each.file).parent for each in self.sources)}
        self._found: dict[tuple[str, str], list[Source]] = {}
        for source in self.sources:  # it grows
            for name in (*source.imports.values(), *starred(source), *_dotted_imports(source)):
                for module in (*self.named(source, name), *self.named(source, name.rpartition(".")[0])):
                    if module not in self.sources:
                        self.sources.append(module)

    def named(self, importer: Source, name: str) -> list[Source]:
        """The files that an import of `name` may mean."""
        if (importer.file, name) not in self._found:
            own, dots = PurePosixPath(importer.file), len(name) - len(name.lstrip("."))
            folders = own.parents[dots - 1 : dots] if dots else {own.parent, *filter(self._is_root, self._folders)}
            stems = [folder.joinpath(*name.split(".")) for folder in folders] if name else []
            files = sorted(each for stem in stems for each in (f"{stem}.py", str(stem / "__init__.py")))
            found = self._found[importer.file, name] = []
            for file in (each for each in files if (self._project.root / each).is_file()):
                with suppress(Declined, SyntaxError, UnicodeError):  # it did not run, and is data or would not import
                    found.append(self._project.source(file))
        return self._found[importer.file, name]

    def is_folder(self, name: str) -> bool:
        """Whether the name may be a package of the project's that has no `__init__.py`."""
        return any(f"/{name.strip('.').replace('.', '/')}/" in f"/{each.file}" for each in self.sources)

    def _is_root(self, folder: PurePosixPath) -> bool:
        return folder == PurePosixPath() or not (self._project.root / folder / "__init__.py").is_file()


def imported_from(source: Source, statement: cst.ImportFrom) -> str:
    return "." * len(statement.relative) + (source.code(statement.module) if statement.module else "")


def starred(source: Source) -> list[str]:
    statements = source.find(cst.ImportFrom)
    return [imported_from(source, each) for each in statements if isinstance(each.names, cst.ImportStar)]


def _dotted_imports(source: Source) -> list[str]:
    return [alias.evaluated_name for statement in source.find(cst.Import) for alias in statement.names]
