"""The rule. It runs in the advisor's process, on what the collector recorded."""

from collections.abc import Iterator

from advisor.engine import Evidence, Problem, rule


@rule("reopened-file", "A file is read again in every step", needs=["file-opens"])
def reopened_file(evidence: Evidence) -> Iterator[Problem]:
    """Reading and parsing the same file in every step repeats work that could be done once."""
    for opened in evidence.collected("file-opens"):
        share = evidence.line_share(opened.site.file, [opened.site.line])
        if opened.times >= evidence.survey.steps and share > 0.02:
            yield Problem(
                site=opened.site,
                title=f"{opened.name} is read in every step",
                evidence=[f"It was opened {opened.times} times in {evidence.survey.steps} steps."],
                cost=evidence.cost(share),
                advice="Read it once before the loop, unless it is meant to change during training.",
            )
