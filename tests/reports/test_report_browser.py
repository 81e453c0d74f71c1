"""The page as a browser shows it."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import Browser, Page, sync_playwright

import sample_reports as samples
from advisor.model.report import Report
from advisor_reports.html import render_html

CHROMIUM = shutil.which("chromium")
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE = {"width": 320, "height": 640}
HOSTILE = '"></title></pre><script>document.title = "ran"</script><img src=x>' + "W" * 200

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")

Opener = Callable[..., Page]


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)


@pytest.fixture
def open_report(browser: Browser, tmp_path: Path) -> Iterator[Opener]:
    """Opens a report, and fails the test on any request or console message."""
    file = tmp_path / "report.html"
    events: list[str] = []

    def open_page(report: Report, **options: Any) -> Page:
        file.write_text(render_html(report, "out"), encoding="utf-8")
        page = browser.new_page(**options)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error.message))
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert set(events) == {file.as_uri()}


def overflows_when_unfolded(page: Page) -> bool:
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    return bool(page.evaluate("document.documentElement.scrollWidth > innerWidth"))


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_fits_a_phone(open_report: Opener, name: str) -> None:
    assert not overflows_when_unfolded(open_report(samples.SAMPLES[name](), viewport=PHONE))


@pytest.mark.parametrize("name", ["large_gain", "crash", "gpu_trace"])
def test_hostile_text_stays_text(open_report: Opener, name: str) -> None:
    page = open_report(samples.with_text(samples.SAMPLES[name](), HOSTILE), viewport=PHONE)
    assert not overflows_when_unfolded(page)
    assert page.locator("script").count() == 1
    assert page.locator("img").count() == 0
    assert HOSTILE in page.inner_text("main")


def test_the_first_screen_holds_the_command(open_report: Opener) -> None:
    box = open_report(samples.large_gain(), viewport=PHONE).locator(".command").first.bounding_box()
    assert box
    assert box["y"] + box["height"] < PHONE["height"]


def test_tables_unfold_and_sort_by_keyboard(open_report: Opener) -> None:
    modules = open_report(samples.large_gain()).locator("details", has_text="Time by module")
    modules.locator("summary").press("Enter")
    for expected in (["head", "body.0", "stem"], ["stem", "body.0", "head"]):
        modules.get_by_role("button", name="Parameters").press("Enter")
        assert modules.locator("td.name").all_inner_texts() == expected


def test_reads_without_javascript(open_report: Opener) -> None:
    page = open_report(samples.large_gain(), java_script_enabled=False)
    page.get_by_text("Time by module").click()
    assert page.get_by_text("body.0").is_visible()
    assert page.get_by_role("button").count() == 0


def test_dark_on_screen_but_light_and_unfolded_on_paper(open_report: Opener) -> None:
    page = open_report(samples.large_gain(), color_scheme="dark")
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) != "rgb(255, 255, 255)"
    page.emulate_media(media="print")
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    assert "body.0" in page.inner_text("main")


@pytest.mark.parametrize("name", ["whole_job", "gpu_trace"])
def test_a_phone_shows_every_time_and_the_whole_of_a_diff(open_report: Opener, name: str) -> None:
    page = open_report(samples.SAMPLES[name](), viewport={"width": 390, "height": 844})
    assert not overflows_when_unfolded(page)
    boxes = page.locator(".scroll, .diff")
    assert boxes.count()
    assert boxes.evaluate_all("boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")
    cells = page.locator(".sortable tbody tr:first-child td.number")
    assert cells.evaluate_all(
        """cells => cells.every(cell => getComputedStyle(cell, '::before').content.includes(
            cell.closest('table').tHead.rows[0].cells[cell.cellIndex].textContent))"""
    )


def test_a_diffs_lines_differ_by_more_than_colour(open_report: Opener) -> None:
    diff = open_report(samples.large_gain(), viewport=PHONE).locator(".fix[open] .diff").first
    edges = diff.locator(".removed, .added").evaluate_all("all => all.map(e => getComputedStyle(e).borderLeftStyle)")
    assert edges == ["dotted", "solid"]
    assert diff.locator("mark").all_inner_texts() == [", num_workers=4, persistent_workers=True"]
