"""Sets the number of torch's threads."""

from advisor.analysis.evidence import Evidence
from advisor.patching import edits
from advisor.patching.origins import Expression, Rewrite
from advisor.patching.source import Declined

MACHINE_SPECIFIC = (
    "The numbers suit this machine's {cores} cores, and the gain depends on how busy other programs keep them. "
    "Check again on another machine, or under another load."
)


def set_threads(evidence: Evidence, count: int) -> Rewrite:
    for source in evidence.project.sources():
        for call in source.calls_to("torch.set_num_threads"):
            if evidence.ran(source.file, source.lines(call)) and call.args:
                origin = evidence.origins.origin(Expression(source, call.args[0].value), evidence.settings.threads)
                if not origin:
                    raise Declined(f"{source.site(call)} computes the number of threads")
                return origin.set_to(count)
    name, imports = edits.reference(evidence.entry, "torch.set_num_threads")
    return Rewrite([*imports, *edits.after_imports(evidence.entry, f"{name}({count})")])
