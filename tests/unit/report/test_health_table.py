"""The ranks' table in the terminal's report."""

import re

from rich.console import Console, Group

from rankwarden.core.records.health import NodeHealth, Sample
from rankwarden.report.health_table import health_section
from rankwarden.report.timeline import Timeline


def test_of_many_ranks_the_slowest_and_the_one_that_leaks_are_shown():
    def sample(rank, minute):
        memory = (500 + 10 * minute * (rank == 70)) * 2**20
        return Sample(rank, minute, memory, rate=0.25 if rank == 40 else 2, allocated=memory - 2**27)

    lines = [
        NodeHealth(time=60 * at, seconds=60, attempt=0, node=0, samples={"r": [sample(rank, at) for rank in range(99)]})
        for at in range(21)
    ]
    with (console := Console(width=200)).capture() as shown:
        console.print(Group(*health_section(Timeline([[]], health=[lines]))))
    assert [re.split("  +", row.strip()) for row in shown.get().splitlines()[2:]] == [
        ["RANK", "STEP", "RATE", "MEMORY", "GROWTH"],
        ["0", "20", "2.0/s", "500 MiB"],
        ["40", "20", "4.0 s/step", "500 MiB"],
        ["70", "20", "2.0/s", "700 MiB", "+600 MiB/h"],
        ["median", "20", "2.0/s", "500 MiB"],
    ]
