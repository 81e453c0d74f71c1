"""The report as one offline page."""

import shlex
from base64 import b64encode
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from advisor.model.report import Report
from advisor_reports import (
    cause,
    charts,
    formats,
    going_on,
    ledger,
    listings,
    memory,
    proof,
    scale,
    step_figures,
    trace_charts,
    verdict,
    wording,
)

MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class Limits:
    """How much of each list and text the page shows. `report.json` has the rest."""

    items: int
    lines: int
    characters: int


# Lists nest, so no one setting suits both a usual report and a vast one. The last fits whatever the report holds.
_LIMITS = (Limits(100, 400, 2000), Limits(30, 80, 500), Limits(10, 30, 300), Limits(3, 8, 200))


def render_html(report: Report, folder: str) -> str:
    for limits in _LIMITS:
        page = _render(report, folder, limits)
        if len(page.encode()) < MAX_BYTES:
            break
    return page


def _render(report: Report, folder: str, limits: Limits) -> str:
    script = _asset("report.js")
    template = _environment(limits).get_template("report.html")
    return template.render(
        report=report,
        folder=folder,
        cases=wording.cases(report),
        style=_asset("report.css"),
        script=script,
        script_digest=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _environment(limits: Limits) -> Environment:
    def clip(value: object) -> object:
        is_plain_text = isinstance(value, str) and not isinstance(value, Markup)
        return formats.printable(str(value), limits.characters) if is_plain_text else value

    def prose(text: str) -> Markup:
        pieces = formats.code_spans(formats.printable(text, limits.characters))
        return Markup().join(Markup("<code>{}</code>").format(piece) if is_code else piece for piece, is_code in pieces)

    environment = Environment(
        loader=PackageLoader("advisor_reports"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=clip,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, trace_charts=trace_charts, listings=listings, limits=limits)
    environment.globals.update(formats=formats, going_on=going_on, proof=proof, verdict=verdict, wording=wording)
    environment.globals.update(cause=cause, ledger=ledger, memory=memory, scale=scale, step_figures=step_figures)
    environment.filters.update(prose=prose, shell=shlex.join)
    return environment


def _asset(name: str) -> Markup:
    return Markup((files("advisor_reports") / "templates" / name).read_text(encoding="utf-8"))
