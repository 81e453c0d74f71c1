"""Finds the project that a report is about. It may have been copied or moved since the check."""

from pathlib import Path

from advisor.model.base import AdvisorError
from advisor.model.report import Report
from advisor.patching.undoing import digest_of, ways_back


def project_root(report: Report, folder: Path) -> Path:
    """The project that holds the report. For a report that is kept elsewhere, the one that we stand in."""
    recorded, folder, here = Path(report.root or ""), folder.resolve(), Path.cwd().resolve()
    script, patched = Path(next(iter(report.command), "")), ways_back(folder)

    def from_working_folder(base: Path) -> Path:
        return (base / script).resolve().parent if script.parts[:1] == ("..",) else base

    def has_the_files(root: Path) -> bool:
        return any((root / file).is_file() for file in report.source_digests if not file.startswith("../"))

    def has_the_same_code(root: Path) -> bool:
        known = {*report.source_digests.items(), *((file, way.code) for file, way in patched.items())}
        return has_the_files(root) and any(digest_of(root / file) == digest for file, digest in known)

    is_gone = not has_the_files(recorded)
    for root in map(from_working_folder, (folder, *folder.parents)):
        # A folder above the checked project, or one from which it was checked, may have files of the same names.
        is_in_use = not script.is_absolute() and (folder.parent.name == ".advisor" or here.is_relative_to(root))
        is_a_namesake = root in recorded.parents or not (is_in_use or has_the_same_code(root))
        if has_the_files(root) and (root == recorded or not is_a_namesake or (is_gone and has_the_same_code(root))):
            return root
    here = from_working_folder(here)
    if has_the_files(here) and (is_gone or (here not in recorded.parents and has_the_same_code(here))):
        return here
    if is_gone and report.source_digests:
        raise AdvisorError(f"The checked files are no longer in {recorded}. Run this in the project's new folder.")
    return recorded
