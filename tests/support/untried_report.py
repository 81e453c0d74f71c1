"""A report with one fix, `r`, that `apply --with r` writes."""

from datetime import UTC, datetime

from advisor.model.report import Environment, Report, Summary, Trial


def report_with(project, changes):
    trial = Trial(
        rule="r", finding=0, title="", effect="exact", state="not measured", reason="", diff="", edits=changes
    )
    unknown = Summary(steps=None, step_ms=None, loader_wait_share=None, gpu_busy_share=None, peak_memory_bytes=None)
    return Report(
        advisor_version="0",
        created=datetime.now(UTC),
        seconds=0,
        root=str(project.root),
        command=["a.py"],
        environment=Environment(),
        summary=unknown,
        trials=[trial],
        source_digests=project.digests(),
    )
