"""`rankwarden report`."""

import json
import time

import click

from ..report.health import read_health
from ..report.journal_reader import read_journal
from ..report.page import page
from ..report.terminal_report import account
from ..report.timeline import Timeline
from ..runs.known_jobs import ControlError, find, nodes_of
from .job_argument import job_argument
from .viewing import as_json, console


@click.command()
@job_argument()
@as_json
@click.option("--html", metavar="FILE", type=click.Path(dir_okay=False, readable=False), help="Write it as one page.")
def report(job: str | None, as_json: bool, html: str | None) -> None:
    """Show what happened to a job, and where the time went."""
    found = find(job)
    running = found.is_running()
    folders = [node.folder for node in nodes_of(found)]
    health = [read_health(folder.health) for folder in folders]
    timeline = Timeline([read_journal(folder.journal) for folder in folders], time.time() if running else None, health)
    if html:
        text = page(timeline, running)
        try:
            with click.open_file(html, "w", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise ControlError(f"cannot write {html}: {error.strerror}") from None
    if as_json:
        click.echo(json.dumps(timeline.as_json(running), indent=2))
    elif not html:
        console().print(account(timeline, running))
