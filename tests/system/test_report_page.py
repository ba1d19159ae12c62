"""The HTML report, in a real browser."""

import re
import shutil
import signal

import pytest
from playwright.sync_api import sync_playwright

from harness import ROOT, require, wait_for
from made_up_job import MIB, MadeUpJob
from rankwarden.report.health import read_health
from rankwarden.report.page import page as page_of

HOSTILE = "</script><img src=x onerror=alert(1)><!-- $data & 'quotes'"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
#: The rows of a canvas that hold a colour, as shares of its height from the top.
PAINTED = """([selector, name]) => {
    const canvas = document.querySelector(selector), pen = canvas.getContext("2d");
    pen.fillStyle = getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
    const wanted = [1, 3, 5].map((at) => parseInt(pen.fillStyle.slice(at, at + 2), 16));
    const pixels = pen.getImageData(0, 0, canvas.width, canvas.height).data, rows = new Set();
    for (let at = 0; at < pixels.length; at += 4)
        if (wanted.every((value, part) => Math.abs(pixels[at + part] - value) < 4) && pixels[at + 3] > 128)
            rows.add(Math.floor(at / 4 / canvas.width) / canvas.height);
    return [...rows];
}"""


@pytest.fixture
def browse(lab):
    require(shutil.which("chromium"), "chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET) as browser,
    ):
        page, troubles = browser.new_page(), []
        for event in ("pageerror", "dialog"):
            page.on(event, troubles.append)
        page.on("request", lambda request: request.url.endswith("/page.html") or troubles.append(request))
        page.on("console", lambda message: message.type != "error" or troubles.append(message.text))

        def browse(job):
            """Of a run folder, or of a made-up job."""
            if isinstance(job, MadeUpJob):
                (lab / "page.html").write_text(page_of(job.timeline(), running=False), encoding="utf-8")
            else:
                assert lab.rankwarden("report", "--html", "page.html", job).returncode == 0
            page.goto((lab / "page.html").as_uri())
            return page

        yield browse
        assert not troubles


def painted(page, selector, colour):
    return page.evaluate(PAINTED, [selector, colour])


def plots(page):
    return page.locator("figure h3").all_inner_texts()


def test_the_jobs_text_stays_text_and_the_culprit_is_marked(lab, browse):
    script = lab.script(f"""
        mark(f"up{{ATTEMPT}}{{RANK}}")
        await_mark(f"up{{ATTEMPT}}0", f"up{{ATTEMPT}}1")
        if RANK == 1:
            raise ValueError({HOSTILE!r} + str(ATTEMPT))
        idle()
    """)
    page = browse(lab.run("--nproc-per-node=2", "--max-restarts=1", "--role", HOSTILE, script).run_dir)
    assert page.inner_text("#culprit p >> nth=0").endswith(f"ValueError: {HOSTILE}1")
    assert page.inner_text("#answer") == "No. It failed." and HOSTILE in page.inner_text("#findings")
    assert page.locator("img").count() == 0 and page.locator("tbody tr").count() == 2
    assert min(painted(page, "#lanes", "stalled")) > 0.45

    whole = page.inner_text("#range")
    page.click("tbody button >> nth=0")
    assert f"ValueError: {HOSTILE}0" in page.inner_text("#failure pre") and page.inner_text("#range") != whole
    page.click("#whole")
    box = page.locator("#lanes").bounding_box()
    page.hover("#lanes", position={"x": box["width"] - 20, "y": 8})
    assert "0, attempt 1, node 0" in page.inner_text("#detail")


def test_a_leak_and_a_slow_rank_stand_out_among_a_thousand_and_any_rank_can_be_picked_out(browse):
    job = MadeUpJob(ranks=1000, role=HOSTILE)
    for number in range(20):
        job.attempt(10 * number, 10 * number + 10, (5 * number, 5 * number + 7), culprit=700)
    job.attempt(200, 2000, (100, 4000)).finish(2000).sample(
        range(205, 2000, 60),
        memory=lambda rank, at: (500 + rank % 7 + at * (rank == 321)) * MIB,
        waited=lambda rank, at: 0.02 if rank == 42 else 0.5,
    )
    page = browse(job)
    assert "321 grew steadily" in page.inner_text("#findings") and "Steps lost40" in page.text_content("#figures")
    assert page.locator("#legend button").all_inner_texts() == [f"{HOSTILE} 42", f"{HOSTILE} 321"]
    assert min(painted(page, "#plot-memory canvas", "line1")) < 0.2 < min(painted(page, "#plot-memory canvas", "line2"))
    assert painted(page, "#plot-rate canvas", "restarting")
    assert all(abs(row - 0.7) < 0.01 for row in painted(page, "#lanes", "stalled") or [0])
    assert page.locator("tbody tr").count() == 21 and "9 of the attempts" in page.inner_text("#outlined")
    assert page.evaluate("document.body.scrollHeight") < 3 * page.viewport_size["height"]

    assert not painted(page, "#plot-memory canvas", "line0")
    page.select_option("#chosen", f"{HOSTILE} 999")
    assert painted(page, "#plot-memory canvas", "line0") and page.evaluate("scroller.scrollTop") > 2000
    plot = page.locator("#plot-memory .u-over")
    corner = {"x": plot.bounding_box()["width"] - 30, "y": 10}
    plot.hover(position=corner)
    assert re.search(r" 321: 2\.\d+ GiB at 3\d min", page.inner_text("#plot-memory .note"))
    plot.click(position=corner)
    assert page.input_value("#chosen") == f"{HOSTILE} 321" and page.locator("img").count() == 0

    whole = page.inner_text("#range")
    plot.drag_to(plot, source_position={"x": 100, "y": 50}, target_position=corner, steps=3)
    wait_for(lambda: page.inner_text("#range") != whole)
    assert page.input_value("#chosen") == f"{HOSTILE} 321"


def test_a_running_job_has_plots_that_follow_the_screen_and_an_old_run_folder_says_why_it_has_none(lab, browse):
    script = lab.script("""
        import rankwarden
        while not (HERE / "go").exists():
            time.sleep(0.01)
        for step in range(10**6):
            rankwarden.heartbeat(step)
            time.sleep(0.01)
    """)
    job = lab.start("--nproc-per-node=2", script)

    def await_sample(measure):
        def samples():
            return [each for line in read_health(job.run_dir / "rank_health.jsonl") for each in line.samples["default"]]

        wait_for(lambda: any(getattr(each, measure) for each in samples()))

    await_sample("cpu")
    page = browse(job.run_dir)
    assert plots(page) == ["Memory", "CPU"] and "no steps were seen" in page.inner_text("#no-plots")
    (lab / "go").touch()
    await_sample("rate")
    page = browse(job.run_dir)
    job.signal(signal.SIGTERM).wait()
    assert plots(page)[:3] == ["Steps a second", "Memory", "Step"] and "It is running" in page.inner_text("#answer")

    page.emulate_media(color_scheme="dark")
    wait_for(lambda: painted(page, "#plot-memory canvas", "line1"))
    page.set_viewport_size({"width": 360, "height": 700})
    wait_for(lambda: page.evaluate("document.documentElement.scrollWidth") == 360)

    page = browse(shutil.copytree(ROOT / "tests/fixtures/v1", lab / "old"))
    assert plots(page) == [] and "no samples" in page.inner_text("#no-plots") and painted(page, "#lanes", "training")


def test_the_page_has_the_kept_step_and_the_steps_lost(lab, browse):
    script = lab.script("""
        import rankwarden
        state = rankwarden.keep_state(things={})
        for _ in range(7):
            state.commit()
        sys.exit(3)
    """)
    figures = browse(lab.run("--state-interval=5", script).run_dir).locator("#figures").text_content()
    assert "Kept step5Steps lost2" in figures
