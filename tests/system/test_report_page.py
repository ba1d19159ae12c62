"""The HTML report, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from harness import require

HOSTILE = "</script><img src=x onerror=alert(1)><!-- $data & 'quotes'"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
#: The top of the lanes that hold each colour, as shares of the canvas's height, with how many pixels have it.
PAINTED = """(name) => {
    const canvas = document.getElementById("lanes"), pen = canvas.getContext("2d");
    pen.fillStyle = getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
    const wanted = [1, 3, 5].map((at) => parseInt(pen.fillStyle.slice(at, at + 2), 16));
    const pixels = pen.getImageData(0, 0, canvas.width, canvas.height).data, rows = new Set();
    for (let at = 0; at < pixels.length; at += 4)
        if (wanted.every((value, part) => pixels[at + part] === value))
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
        page.on("request", lambda request: request.url.startswith("file:") or troubles.append(request))
        page.on("console", lambda message: message.type != "error" or troubles.append(message.text))

        def browse(run_dir):
            assert lab.rankwarden("report", "--html", "page.html", run_dir).returncode == 0
            page.goto((lab / "page.html").as_uri())
            return page

        yield browse
        assert not troubles


def test_the_jobs_text_stays_text_and_the_culprit_is_marked(lab, browse):
    script = lab.script(f"""
        mark(f"up{{ATTEMPT}}{{RANK}}")
        await_mark(f"up{{ATTEMPT}}0", f"up{{ATTEMPT}}1")
        if RANK == 1:
            raise ValueError({HOSTILE!r} + str(ATTEMPT))
        idle()
    """)
    page = browse(lab.run("--nproc-per-node=2", "--max-restarts=1", "--role", HOSTILE, script).run_dir)
    assert page.inner_text("#headline").endswith(f"ValueError: {HOSTILE}1")
    assert page.locator("img").count() == 0 and page.locator("tbody tr").count() == 2
    assert min(page.evaluate(PAINTED, "culprit")) > 0.45

    whole = page.inner_text("#range")
    page.click("tbody button >> nth=0")
    assert f"ValueError: {HOSTILE}0" in page.inner_text("#evidence") and page.inner_text("#range") != whole
    page.click("#whole")
    box = page.locator("#lanes").bounding_box()
    page.hover("#lanes", position={"x": box["width"] - 20, "y": 8})
    assert "0, attempt 1, node 0" in page.inner_text("#detail")


def test_a_thousand_processes_and_a_hundred_attempts_stay_readable(lab, browse):
    """A real job's journal, with its ranks and attempts copied."""
    real = lab.run("--max-restarts=1", "--no-python", "sh", "-c", "sleep 0.2; exit 3")
    header, *entries = real.events()
    first = entries[: [each["event"] for each in entries].index("restart_planned") + 1]
    with open(real.run_dir / "events.jsonl", "w") as journal:
        print(json.dumps(header), file=journal)
        for attempt in range(100):
            for entry in first:
                for rank in range(1000) if entry["event"].startswith("process_") else [None]:
                    copy = entry | {"time": entry["time"] + attempt, "attempt": attempt}
                    if rank is not None:
                        copy |= {"rank": rank, "index": rank, "pid": entry["pid"] + (rank != 700) * (rank + 1)}
                    print(json.dumps(copy), file=journal)
    page = browse(real.run_dir)
    assert page.locator("tbody tr").count() == 100
    assert all(abs(row - 0.7) < 0.01 for row in page.evaluate(PAINTED, "culprit") or [0])
    assert page.evaluate("document.body.scrollHeight") < 2 * page.viewport_size["height"]
    assert len(lab.rankwarden("report", real.run_dir).stdout.splitlines()) < 40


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
