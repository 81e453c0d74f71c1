"""What the three renderers say."""

import io
import re
from collections.abc import Callable
from html import unescape

import pytest
from rich.console import Console

import sample_reports as samples
from advisor.model.ledger import LedgerRow
from advisor.model.profile import Arithmetic, LineTime, ModuleTime, Phases
from advisor.model.report import Cost, Environment, Finding, GateResult, Report
from advisor.model.trace import TraceProfile
from advisor_reports import charts, formats, listings, modules, wording
from advisor_reports.html import MAX_BYTES, render_html
from advisor_reports.markdown import render_markdown
from advisor_reports.terminal import print_verdict

Renderer = Callable[[Report, str], str]


def terminal_text(report: Report, folder: str, encoding: str = "utf-8") -> str:
    pipe = io.TextIOWrapper(io.BytesIO(), encoding)
    print_verdict(report, folder, Console(file=pipe, width=80, force_terminal=False))
    pipe.seek(0)
    return pipe.read()


def page_text(report: Report, folder: str) -> str:
    return unescape(re.sub(r"<(style|script)>.*?</\1>|<[^>]*>", "", render_html(report, folder), flags=re.DOTALL))


@pytest.fixture(params=[terminal_text, render_markdown, page_text])
def render(request: pytest.FixtureRequest) -> Renderer:
    renderer: Renderer = request.param
    return renderer


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_no_python_value_leaks_into_the_text(render: Renderer, name: str) -> None:
    assert not re.search(r"\b(None|nan|inf)\b", render(samples.SAMPLES[name](), "out"))


def test_a_gain_comes_with_its_interval_labels_and_commands(render: Renderer) -> None:
    text = render(samples.large_gain(), "my runs/1")
    assert f"2.37{formats.TIMES} faster with 2 fixes" in text
    assert f"2.23{formats.TIMES} to 2.51{formats.TIMES}" in text
    assert "advisor apply 'my runs/1' --with batch-size" in text
    for expected in ("train.py:41", "fewer bits", "at most 31%", "--budget 240", "Not measured here: tf32", "8 cores"):
        assert expected in text


def with_ledger(report: Report, **changes: object) -> Report:
    profile = report.profile.model_copy(update={"ledger": samples.ledger(**changes)})
    return report.model_copy(update={"profile": profile})


@pytest.mark.parametrize("report", [samples.whole_job(), with_ledger(samples.no_gain())], ids=["patch", "no patch"])
def test_the_ledger_comes_before_the_findings(render: Renderer, report: Report) -> None:
    top = render(report, "out").split("The model waits for its data")[1]  # between the lead and the list
    for expected in ("The whole job takes about 83 minutes", "40,000 steps", "80 times", "at most 20 s", "train.py:71"):
        assert expected in top


def test_the_projected_gain_is_on_the_ledgers_scale_and_only_for_what_was_timed(render: Renderer) -> None:
    report = samples.whole_job()
    measured = report.recommended.measurement
    timed = 4280 if measured.unit == "step" else 4320
    was, now = formats.times(5000e3, (5000 - timed * (1 - 1 / 2.37) - max(0, measured.one_off_seconds)) * 1e3)
    assert f"{now}, was {was}" in render(report, "out")


def test_a_ledger_says_what_it_does_not_know(render: Renderer) -> None:
    rows = [*samples.ledger().rows[:3], LedgerRow(part="evaluation", seconds=None)]
    text = render(with_ledger(samples.large_gain(), rows=rows, scope="epoch", bound="at least"), "out")
    assert "An epoch takes at least 83 minutes" in text
    assert re.search(rf"Evaluation\W+{formats.NOT_MEASURED}", text)
    assert "The job's length is not known" in text
    assert "Whole job" not in text


def test_a_freed_leak_claims_no_speed(render: Renderer) -> None:
    text = render(samples.leak(), "out")
    assert "No speed-up is claimed" in text
    assert "583 steps" in text
    assert not re.search("faster|Whole job", text)


def test_a_crash_names_the_error_and_the_fix(render: Renderer) -> None:
    text = render(samples.crash(), "out")
    assert "RuntimeError: Trying to backward" in text
    assert "advisor apply out --with rnn-history" in text


@pytest.mark.parametrize("report", [samples.gpu_trace(), samples.report()])
def test_without_a_fix_there_is_nothing_to_apply(render: Renderer, report: Report) -> None:
    text = render(report, "out")
    assert "advisor apply" not in text
    assert formats.NOT_MEASURED in text


def test_without_a_gain_only_a_fix_that_passed_the_gate_is_offered_and_by_name(render: Renderer) -> None:
    text = render(samples.no_gain(), "out")
    assert text.count("advisor apply") == text.count("advisor apply out --with loader-stall") == 1
    assert "no gain was confirmed" in text


def test_kept_trials_are_not_in_a_patch_that_was_never_confirmed(render: Renderer) -> None:
    text = render(samples.large_gain().model_copy(update={"recommended": None, "interrupted": True}), "out")
    assert "interrupted" in text
    assert "Not confirmed" in text
    assert "In the patch" not in text


def test_the_mirror_tier_is_best_effort(render: Renderer) -> None:
    assert "best effort" in render(samples.report(environment=Environment(isolation="mirror")), "out")


def test_control_characters_never_reach_the_reader(render: Renderer) -> None:
    text = render(samples.with_text(samples.large_gain(), "\x1b[2J\x9b\u202e\udc80"), "out\x1b\udc80")
    assert not re.search("[\x1b\x9b\u202e\udc80]", text)


def test_the_verdict_fits_a_screen_and_shows_markup_as_text() -> None:
    assert len(terminal_text(samples.large_gain(), "out").splitlines()) <= 30
    assert "[/bold] :smile:" in terminal_text(samples.with_text(samples.large_gain(), "[/bold] :smile:"), "out")


def test_the_verdict_prints_to_an_ascii_pipe() -> None:
    assert "2.37x faster" in terminal_text(samples.large_gain(), "résumé", "ascii")


def test_markdown_keeps_users_text_inert() -> None:
    text = render_markdown(samples.report(notes=["<img> [a](b) @torch `x[0]`"]), "out")
    assert "- \\<img\\> \\[a\\](b) @\u2060torch `x[0]`" in text
    assert "````diff\n```\n````" in render_markdown(samples.with_text(samples.large_gain(), "```"), "out")


def test_a_vast_report_stays_small_and_says_what_it_left_out() -> None:
    report = samples.large_gain()
    trace = samples.trace_profile().model_dump()
    trace["timeline"] |= dict.fromkeys(["host", "device", "communication", "syncs"], trace["timeline"]["host"] * 2000)
    profile = report.profile.model_copy(
        update={"trace": TraceProfile(**trace), "modules": report.profile.modules * 500}
    )
    lists = {"findings": report.findings * 10, "trials": report.trials * 10, "profile": profile}
    vast = samples.with_text(report.model_copy(update=lists), ('"' * 300 + "\n") * 20)
    page = render_html(vast, "out")
    assert len(page.encode()) < MAX_BYTES
    assert "more in <code>report.json</code>" in page
    assert len(render_markdown(vast, "out")) < 65_536


def test_a_loss_that_is_not_finite_breaks_the_curve() -> None:
    gate = samples.large_gain().trials[0].gate
    assert gate
    plot = charts.loss_plot(gate.model_copy(update={"losses_before": [], "losses_after": [1.0, 1.0, None, 1.0]}))
    assert plot
    assert plot.paths["patched"].count("M") == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (formats.milliseconds(None), "not measured"),
        (formats.milliseconds(0.04), "40 µs"),
        (formats.milliseconds(999.7), "1 s"),
        (formats.seconds(7200), "2 h"),
        (formats.size(999_999), "1 MB"),
        (formats.percent(0.0002), "<0.1%"),
        (formats.percent(0.998), "99.8%"),
        (formats.cost(Cost(), "a step"), "cost not measured"),
        (formats.cost(Cost(share=0), "a step"), "0% of a step"),
    ],
)
def test_numbers(text: str, expected: str) -> None:
    assert text == expected


def test_a_fix_timed_on_one_pair_is_on_the_ladder_without_an_interval() -> None:
    report = samples.large_gain()
    first = report.trials[0]
    assert first.measurement
    single = first.measurement.model_copy(update={"speedup": None, "pairs": 1, "before_ms": 30, "after_ms": 10})
    report = report.model_copy(
        update={"trials": [first.model_copy(update={"measurement": single}), *report.trials[1:]]}
    )
    gain = charts.trial_gains(report)[0]
    assert (gain.speedup.estimate, gain.has_interval) == (3, False)
    assert f"3.00{formats.TIMES} no interval" in page_text(report, "out")


def test_each_phase_is_shown_before_and_after() -> None:
    report = samples.large_gain()
    assert report.profile.phases
    assert f"{formats.milliseconds(report.profile.phases.data_ms)} → 3 ms" in page_text(report, "out")


def test_a_leak_is_a_key_figure_without_a_patch_too(render: Renderer) -> None:
    assert "Unfixed, memory lasts" in render(samples.leak().model_copy(update={"recommended": None}), "out")


def test_a_place_in_a_notebook_names_its_cell(render: Renderer) -> None:
    report = samples.large_gain()
    findings = [each.model_copy(update={"file": "a.ipynb", "cell": 4, "line": 2}) for each in report.findings]
    assert "a.ipynb, cell 4, line 2" in render(report.model_copy(update={"findings": findings}), "out")


def test_a_diff_names_its_places_and_keeps_code_that_looks_like_a_header() -> None:
    diff = "--- a/my a.py\t\n+++ b/my a.py\t\n@@ -7,2 +7,1 @@\n--- a/b\n x\n"
    diff += "--- a/b.ipynb\n+++ b/b.ipynb\n@@ cell 2, line 1 @@\n+y\n"
    assert listings.diff_lines(diff) == [
        ("place", "my a.py, line 7"),
        ("removed", "--- a/b"),
        ("", " x"),
        ("place", "b.ipynb, cell 2, line 1"),
        ("added", "+y"),
    ]


def test_times_to_compare_share_a_unit_where_they_can() -> None:
    assert formats.times(137_000, 92_600) == ["137 s", "92.6 s"]
    assert formats.times(2600, 120) == ["2.6 s", "120 ms"]


def with_profile(report: Report, **changes: object) -> Report:
    return report.model_copy(update={"profile": report.profile.model_copy(update=changes)})


@pytest.mark.parametrize(
    ("arithmetic", "expected"),
    [
        (
            Arithmetic(least_ms=9, share=0.9, threads=2),
            "need 90% of its step (9 ms) at this CPU's measured rate. Little",
        ),
        (Arithmetic(least_ms=1, share=0.1), "need 10% of its step (1 ms) at this GPU's measured rate. The rest"),
        (Arithmetic(least_ms=9, share=0.9, threads=2, is_bound=True), "need at most 90%"),
        (Arithmetic(not_measured="it is compiled"), "not measured: it is compiled."),
    ],
)
def test_no_findings_comes_with_the_distance_from_the_limit(
    render: Renderer, arithmetic: Arithmetic, expected: str
) -> None:
    assert expected in render(with_profile(samples.report(), arithmetic=arithmetic), "out")


def test_a_step_that_is_one_line_is_shown_by_module(render: Renderer) -> None:
    def module(name: str, kind: str, ms: float) -> ModuleTime:
        unknown = {"parameters": 0, "input_shape": None, "output_shape": None, "calls": 1}
        return ModuleTime.model_validate(
            {"name": name, "type": kind, "forward_ms": ms, "backward_ms": 2 * ms} | unknown
        )

    layer = [("", "Layer", 7), (".ffn", "Ffn", 5), (".attention", "Attention", 2)]
    layers = [(f"bert.layer.{n}{part}", *rest) for n in range(4) for part, *rest in layer]
    report = with_profile(
        samples.report(),
        phases=Phases(data_ms=0, forward_ms=30, backward_ms=60, optimizer_ms=10, other_ms=0),
        lines=[LineTime(file="train.py", line=9, code="trainer.train()", hits=0, ms=100, share=1)],
        modules=[module("bert", "Bert", 29), *(module(*each) for each in layers)],
        arithmetic=Arithmetic(not_measured="it is compiled"),
    )
    report = report.model_copy(update={"summary": report.summary.model_copy(update={"step_ms": 100})})
    expected = "bert.layer.*.ffn (forward 20%, backward 40%), bert.layer.*.attention (forward 8.0%, backward 16%)"
    assert expected in render(report, "out").replace("`", "")
    assert sum(part.ms for part in modules.parts_of(report)) == pytest.approx(90)


def test_the_gpu_is_as_busy_in_its_chart_as_at_the_top() -> None:
    trace = samples.trace_profile().model_copy(update={"step_ms": 20})
    phases = Phases(data_ms=1, forward_ms=3, backward_ms=6, optimizer_ms=2, other_ms=0)
    report = with_profile(samples.report(), trace=trace, phases=phases)
    summary = report.summary.model_copy(update={"step_ms": 12, "gpu_busy_share": 0.7})
    text = " ".join(page_text(report.model_copy(update={"summary": summary}), "out").split())
    for expected in ("GPU busy 70%", "Busy for 8.4 ms (70%), idle for 3.6 ms", "Idle for data 1 ms"):
        assert expected in text
    assert "20 ms" not in text and "42%" not in text


def test_the_originals_peak_memory_has_one_value() -> None:
    report = samples.large_gain()
    assert report.recommended
    scouted = [trend.model_copy(update={"peak_bytes": 777_000_000}) for trend in report.profile.memory]
    summary = report.summary.model_copy(update={"peak_memory_bytes": 777_000_000})
    text = " ".join(page_text(with_profile(report, memory=scouted).model_copy(update={"summary": summary}), "").split())
    assert "777 MB" not in text
    assert text.count(formats.size(report.recommended.measurement.before_memory_bytes)) == 3


def test_a_cost_between_steps_is_a_share_of_an_epoch() -> None:
    cost = Cost(share=0.1, ms_per_step=2, epoch_share=0.4)
    assert formats.cost(cost, "a step") == "10% of a step (2 ms), 40% of an epoch"


def changed(report: Report, **changes: object) -> Report:
    return report.model_copy(update=changes)


def test_no_findings_says_where_the_time_goes_and_what_was_not_looked_for(render: Renderer) -> None:
    unjudged = [samples.RULES[2].model_copy(update={"rule": f"gpu-{n}"}) for n in range(12)]
    broken = samples.RULES[1].model_copy(update={"rule": "broken", "state": "error"})
    report = with_ledger(samples.report(rules=[*unjudged, broken], deselected=["padding"]))
    text = render(report, "out").replace("`", "")
    for expected in (
        "Waiting for data: 46% of the job. The slowest line there is train.py:52",
        "12 rules could not be judged here, 1 rule failed with an error, 1 rule left out by your settings",
        "gpu-10, gpu-11",
        "error: broken",
        "ignore: padding",
        "A cheaper model or algorithm",
    ):
        assert expected in text


def test_no_findings_without_a_ledger_names_lines_or_operators(render: Renderer) -> None:
    assert "Of a step: train.py:52 54%" in render(samples.report(), "out").replace("`", "")
    assert "time: aten::mm 75%" in render(changed(samples.gpu_trace(), findings=[]), "out").replace("`", "")


def test_a_hot_line_is_never_cut_from_the_summary(render: Renderer) -> None:
    others = [samples.finding("other", "Other", 41, Cost(share=0.5))] * 14
    report = samples.report(findings=[*others, samples.finding("hot-line", "A hot line", 7, Cost(share=0.2))])
    assert "A hot line" in render(report, "out").partition("Where a step goes")[0]


def ranked(report: Report) -> list[str]:
    cases = wording.cases(report)
    assert all(trial.rule == case.finding.rule for case in cases for trial in case.trials)
    return [case.finding.rule for case in cases]


def found(**costs: Cost) -> list[Finding]:
    return [samples.finding(rule, rule, 41, cost) for rule, cost in costs.items()]


def test_costs_are_weighed_by_the_whole_job_and_a_bound_comes_after_them() -> None:
    findings = found(bound=Cost(share=0.9, is_bound=True), step=Cost(share=0.6), epoch=Cost(epoch_share=0.3))
    rows = [LedgerRow(part="steps", seconds=1000), LedgerRow(part="evaluation", seconds=4000)]
    assert ranked(with_ledger(samples.report(findings=findings), rows=rows)) == ["epoch", "step", "bound"]
    assert ranked(samples.report(findings=findings)) == ["step", "epoch", "bound"]


def test_a_measured_saving_replaces_the_cost() -> None:
    report = samples.report(
        findings=found(small=Cost(share=0.8), advice=Cost(share=0.2), large=Cost(share=0.1, is_bound=True)),
        trials=[samples.trial("small", 0, "", "kept", 1.1), samples.trial("large", 2, "", "kept", 2)],
        recommended=samples.recommendation(["small", "large"], samples.measurement(2.2)),
    )
    assert ranked(report) == ["large", "advice", "small"]


def test_a_fix_that_saved_nothing_does_not_lead(render: Renderer) -> None:
    report = samples.report(
        findings=found(bound=Cost(share=0.9, is_bound=True), lost=Cost(share=0.5), won=Cost(share=0.2)),
        trials=[samples.trial("won", 2, "", "kept", 1.2), samples.trial("lost", 1, "", "rejected", 0.9)],
        recommended=samples.recommendation(["won"], samples.measurement(1.2)),
    )
    assert ranked(report) == ["won", "lost", "bound"]
    assert re.search(r"Main cause\W*won at", render(report, "out"))


def bundle() -> Report:
    gate = GateResult(passed=True, effect="exact", checks=[], shared_by=["a", "b"])
    return samples.report(
        findings=found(advice=Cost(share=0.05), a=Cost(share=0.1), b=Cost(share=0.6, is_bound=True)),
        trials=[samples.trial(rule, index, "", "kept", None, gate=gate) for index, rule in enumerate("ab", 1)],
        recommended=samples.recommendation(["a", "b"], samples.measurement(2)),
    )


def test_fixes_timed_together_rank_by_their_part_of_the_gain() -> None:
    assert ranked(bundle()) == ["b", "a", "advice"]


def test_a_shared_proof_is_not_shown_as_one_fixs_own(render: Renderer) -> None:
    assert render(bundle(), "out").count("One proof covers 2 fixes together (a, b)") == 2
    assert page_text(bundle(), "out").count("checks passed by 2 fixes together") == 2
    assert "One proof" not in render(samples.large_gain(), "out")


def with_one_trial(state: str, estimate: float | None = None, **changes: object) -> Report:
    trials = [samples.trial("loader-stall", 0, "Load with workers", state, estimate, gate=None)]
    return changed(samples.no_gain(), trials=trials, **changes)


@pytest.mark.parametrize(
    ("report", "headline", "command"),
    [
        (samples.report(), "No findings", "advisor verify --against HEAD train.py"),
        (changed(samples.no_gain(), trials=[]), "no fix tried", "advisor verify --against HEAD train.py"),
        (with_one_trial("out of budget", can_resume=True), "no fix tried", "advisor check --resume out"),
        (with_one_trial("not measured"), "no fix tried", "advisor check train.py --epochs 90"),
        (with_one_trial("not measured", preview=True), "Preview", "advisor check train.py --epochs 90"),
        (with_one_trial("inconclusive", 1.03), "no proven gain", "advisor check --budget 240 train.py"),
        (with_one_trial("rejected", 0.9), "no proven gain", "advisor verify --against HEAD train.py"),
        (samples.gpu_trace(), "58% idle, mostly waiting for the host to launch work", "advisor check train.py"),
    ],
)
def test_without_a_gain_a_command_precedes_the_figures(
    render: Renderer, report: Report, headline: str, command: str
) -> None:
    text = render(report, "out")
    top = text.partition("Step time")[0]
    assert headline in top and command in top
    assert all(finding.title in top for finding in report.findings)
    assert ("no proven gain" in text) == (headline == "no proven gain")


def test_a_finding_that_another_fix_cured_asks_for_no_edit(render: Renderer) -> None:
    cured = samples.finding("memory-growth", "Host memory grows", 12, Cost(bytes=10**9), is_cured=True)
    report = samples.leak()
    text = render(report.model_copy(update={"findings": [*report.findings, cured]}), "out")
    assert "advisor verify" not in text and (render is terminal_text or "Freed by the patch" in text)
