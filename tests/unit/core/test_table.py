"""The transition table: its own soundness, and the diagram in the manual."""

import collections
import re

import pytest

from harness import ROOT
from rankwarden.core.lifecycle.table import ACTIVE, TRANSITIONS, Nodes, State, Trigger


def edges(nodes):
    rows = (row for row in TRANSITIONS if row[3] in (nodes, Nodes.ANY))
    return [(source, trigger, target) for sources, trigger, target, _ in rows for source in sources]


def reachable(nodes, start, avoiding=None):
    found = {start}
    while more := {to for source, _, to in edges(nodes) if source in found and to is not avoiding} - found:
        found |= more
    return found


@pytest.mark.parametrize("nodes", [Nodes.ONE, Nodes.SEVERAL])
def test_no_trigger_has_two_rows_for_one_state(nodes):
    assert max(collections.Counter(edge[:2] for edge in edges(nodes)).values()) == 1


@pytest.mark.parametrize("nodes", [Nodes.ONE, Nodes.SEVERAL])
def test_every_state_can_finish_and_a_started_group_only_by_being_cleared(nodes):
    assert reachable(nodes, State.NEW) == set(State) - ({State.JUDGING} if nodes is Nodes.SEVERAL else set())
    assert all(State.FINISHED in reachable(nodes, state) for state in reachable(nodes, State.NEW))
    assert reachable(nodes, State.OPENING, avoiding=State.CLEARING) == set(ACTIVE)
    assert State.FINISHED not in reachable(nodes, State.NEW, avoiding=State.CLOSING)


def test_every_trigger_has_a_row():
    assert {row[1] for row in TRANSITIONS} == set(Trigger)


def test_the_diagram_in_the_manual_is_the_table():
    """If this fails, paste the lines that it prints into the diagram."""
    expected = []
    for sources, trigger, target, nodes in TRANSITIONS:
        names = [source.name for source in sources]
        if set(ACTIVE) <= set(sources):
            names = ["ACTIVE", *(source.name for source in sources if source not in ACTIVE)]
        label = trigger.value + {Nodes.ONE: " (1)", Nodes.SEVERAL: " (n)", Nodes.ANY: ""}[nodes]
        expected += [f"{name} --> {target.name}: {label}" for name in names]
    print(*expected, sep="\n")
    diagram = re.search(r"```mermaid\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    assert sorted(line.strip() for line in diagram.splitlines() if "-->" in line) == sorted(expected)
    assert set(re.findall(r"\b[A-Z]+\b", re.search(r"state ACTIVE {(.*?)}", diagram, re.DOTALL)[1])) == {
        state.name for state in ACTIVE
    }
