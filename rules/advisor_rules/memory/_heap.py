"""A last resort for fixes that work in parts: on Linux, glibc's heap can grow with every part."""

from dataclasses import replace

from advisor.engine import Evidence, Fix
from advisor.patching import edits

SLACK_SHARE, SLOWS = 0.06, 0.3
"""Of the limit, and of the job's time. They only put this form after the plain ones."""

PATCH = """# Hand large freed blocks back at once, or glibc's heap grows with each part of a batch.
if {platform}.libc_ver()[0] == {glibc}:
    {ctypes}.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD"""


def with_a_tight_heap(evidence: Evidence, fixes: list[Fix]) -> list[Fix]:
    """Adds the strongest fix once more, with a setting that keeps freed parts out of the heap."""
    overweight, source = evidence.overweight, evidence.entry
    is_glibc = evidence.on_cpu and (evidence.environment.platform or "").startswith("Linux")
    if not (is_glibc and fixes and fixes[-1].relief) or any(e.has_name("mallopt") for e in evidence.project.sources()):
        return fixes
    (ctypes, first), (platform, second) = edits.reference(source, "ctypes"), edits.reference(source, "platform")
    setting = edits.after_imports(source, PATCH.format(ctypes=ctypes, platform=platform, glibc=source.quoted("glibc")))
    last, slack = fixes[-1], round(SLACK_SHARE * overweight.limit_bytes)
    relief = replace(fixes[-1].relief, data_bytes=slack, slows=fixes[-1].relief.slows + SLOWS)
    title = f"{last.title}, and hand freed memory back at once"
    return [*fixes, replace(last, title=title, edits=[*first, *second, *setting, *last.edits], relief=relief)]
