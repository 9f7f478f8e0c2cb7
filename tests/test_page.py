"""The HTML page in headless Chromium, and the other places that model text reaches."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests import honest
from vllm_spyre_tests._report import Tally, html, text

HOSTILE = "</pre><script>document.title='ran'</script><img src=x>\x1b]0;title\x07\n::error::x"
_MEASURE = """<iframe src="report.html" width=1200 height=900 onload="
  const page = this.contentDocument, all = s => [...page.querySelectorAll(s)];
  document.body.textContent = JSON.stringify({
    title: page.title, injected: all('script, img').length, rows: all('#matrix tr').length,
    drawn: all('svg .wrong').filter(e => e.getBoundingClientRect().width > 0).length,
    dots: all('svg circle.engine').filter(e => e.getBoundingClientRect().width > 0).length,
    tops: all('.texts pre').map(e => e.getBoundingClientRect().top),
    shown: page.body.innerText.includes('<script>document.title'),
    overflows: page.documentElement.scrollWidth > 1200,
  })"></iframe>"""


def tally_of(tiny, wrong):
    transcript = honest.spoiled(
        honest.transcript(tiny), arrived=0, prefill_steps=[0], token_steps=range(8)
    )
    if wrong:
        transcript = honest.spoiled(honest.shifted(transcript, -0.5, position=3), text=HOSTILE)
    names = {"model": HOSTILE.replace("/", ""), "id": HOSTILE} if wrong else {}
    tally = Tally()
    tally.add(honest.case(tiny, transcript, **names), honest.verdict(tiny, transcript, **names))
    return tally


def in_browser(page, folder):
    browser = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not browser:
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("Chromium is not installed")
    (folder / "report.html").write_text(page)
    (folder / "measure.html").write_text(_MEASURE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"]
    flags += [f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.getuid() == 0)]
    command = [browser, *flags, "--dump-dom", (folder / "measure.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return json.loads(re.search("<body>(.*)</body>", dom, re.DOTALL)[1])


def test_a_green_page(tiny, tmp_path):
    seen = in_browser(html.page(tally_of(tiny, wrong=False), complete=True), tmp_path)
    assert seen["title"].startswith("Passed")
    assert (seen["rows"], seen["drawn"], seen["overflows"]) == (2, 0, False)


def test_a_red_page_draws_the_fault_and_keeps_text_as_text(tiny, tmp_path):
    seen = in_browser(html.page(tally_of(tiny, wrong=True), complete=True), tmp_path)
    assert seen["title"].startswith("1 failed")
    assert (seen["injected"], seen["shown"], seen["overflows"]) == (0, True, False)
    assert seen["drawn"] == 2  # one step of the timeline, and one point over the limit
    engine_top, reference_top = seen["tops"]
    assert engine_top == reference_top


def test_terminal_and_job_summary_keep_text_as_text(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    tally = tally_of(tiny, wrong=True)
    text.write_job_summary(tally)
    summary = (tmp_path / "summary.md").read_text()
    assert "| eager | static |" in summary
    assert "<script" not in summary
    for shown in (text.terminal(tally), text.escape_for_terminal(HOSTILE)):
        assert "\x1b" not in shown
        assert not re.search(r"(?m)^\s*::", shown)
