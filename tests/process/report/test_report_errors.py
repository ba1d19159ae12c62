"""An error in reporting reaches neither the job nor its result."""

import socket

import pytest

BREAK = """
    import pkgutil, runpy, sys
    owner, _, name = sys.argv[1].rpartition(".")
    def broken(*arguments, **keywords):
        raise ZeroDivisionError
    setattr(pkgutil.resolve_name(f"rankwarden.{owner}"), name, broken)
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    "part",
    [
        "report.record.JobRecord.apply",
        "report.record.JobRecord.result",
        "report.messages.describe",
        "report.summary.summary",
        "report.metrics.Metrics.on_record",
        "report.metrics.Metrics.__init__",
        "hosts.registry.AllHosts.on_record",
        "hosts.registry.AllHosts.on_deadline",
        "hosts.registry.AllHosts.finish",
        "runtime.output.lines.LineChannel.feed",
        "runtime.output.lines.LineChannel.close",
        "runtime.probe.hangs.HangWatch.on_output",
        "runtime.diagnosis.collector.advise",
        "runtime.diagnosis.collector.with_source",
        "core.diagnosis.traces.last_lines",
        "core.diagnosis.traces.crash_stack",
    ],
)
def test_a_job_restarts_and_completes_with_a_part_broken(lab, part):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    flags = ["--max-restarts=1", *[f"--metrics-port={port}"] * ("metrics" in part)]
    script = lab.script("print('working', flush=True); ATTEMPT or os.abort()")
    job = lab.run(*flags, script, prefix=["python", lab.file("break.py", BREAK), part])
    errors = job.events("internal_error")
    (job.run_dir / "events.jsonl").unlink()  # The fixture fails a test that leaves such errors.
    assert (job.status, job.result["outcome"], job.result["exit_code"]) == (0, "completed", 0)
    assert job.log(0, attempt=1).read_text() == "working\n"
    assert [each["error"] for each in errors].count("ZeroDivisionError()") == 1
