"""Any input to one of our parsers is either read or refused with a message. Settings are in `plan/test_values.py`."""

import contextlib
import itertools
import json
import shlex
from pathlib import Path

import click
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwarden.cluster.codec import LONGEST_MESSAGE, BadMessage, Codec
from rankwarden.cluster.messages import Board, Question
from rankwarden.commands.run import run
from rankwarden.core.records import probe_messages as messages
from rankwarden.hosts.slurm.hostlist import hosts_in
from rankwarden.plan import commands
from rankwarden.plan.errors import PlanError
from rankwarden.report.journal_reader import read_journal
from rankwarden.report.page import page
from rankwarden.report.terminal_report import account
from rankwarden.report.timeline import Timeline

JOURNAL = Path(__file__).parents[1] / "fixtures" / "v1" / "events.jsonl"
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
words = st.text(st.characters(blacklist_characters="\0", blacklist_categories=["Cs"]), max_size=12)


def test_host_lists_keep_their_padding():
    assert list(hosts_in("a[08-10,12],b,r[1-2]n[0-1]")) == [
        "a08",
        "a09",
        "a10",
        "a12",
        "b",
        "r1n0",
        "r1n1",
        "r2n0",
        "r2n1",
    ]


@given(st.text("ab01-,[] ", max_size=24))
def test_any_text_is_a_host_list_or_is_refused(text):
    with contextlib.suppress(PlanError):
        hosts = list(itertools.islice(hosts_in(text), 100))
        assert hosts and not set("".join(hosts)) & set("[], ")


@given(st.lists(words.filter(lambda word: "\\\n" not in word), max_size=4))
def test_a_quoted_command_splits_into_its_words(arguments):
    assert commands.command(shlex.join(["program", *arguments])) == ("program", *arguments)


@given(st.lists(words | st.sampled_from(["--log", "--nproc", "--", "-m", "--help", "--r=16"]), max_size=5))
def test_whatever_follows_the_script_is_the_scripts(arguments):
    assert run.make_context("run", ["--nproc_per=2", "train.py", *arguments]).params["arguments"] == tuple(arguments)


@given(
    st.lists(words | st.sampled_from(["--n", "--nproc", "--", "-r", "-r=3", "--grace=", "-", "--no-probe"]), max_size=5)
)
def test_any_command_line_is_read_or_refused(line):
    with contextlib.suppress(click.UsageError, click.exceptions.Exit):
        assert run.make_context("run", line).params["script"] is not None


@given(st.text(max_size=30), st.sampled_from(Board.__struct_fields__), values)
def test_a_store_message_is_what_its_type_says_or_is_refused(noise, field, value):
    body = json.dumps(msgspec.to_builtins(Board(job="job")) | {field: value})
    for text in (noise, f"1 - {noise}", f"1 - {body}"):
        with contextlib.suppress(BadMessage):
            assert isinstance(Codec("run", None).decode(text), Board)


@given(words, st.data())
def test_a_signed_message_cannot_be_changed_or_moved_to_another_job(what, data):
    codec, question = Codec("run", "secret"), Question(asker="a", number=1, what=what)
    text = codec.encode(question)
    assert codec.decode(text) == question
    at = data.draw(st.integers(0, len(text) - 1))
    changed = text[:at] + data.draw(st.characters().filter(lambda each: each != text[at])) + text[at + 1 :]
    for reader, given_text in (
        (codec, changed),
        (Codec("other", "secret"), text),
        (codec, Codec("run", None).encode(question)),
    ):
        with pytest.raises(BadMessage):
            reader.decode(given_text)


def test_store_messages_are_bounded():
    for text in ("1 - " + " " * LONGEST_MESSAGE, "1 - " + "[" * 100_000):
        with pytest.raises(BadMessage):
            Codec("run", None).decode(text)


@given(
    st.sampled_from(["hello", "raised", "progress", "stacks", "notice"]),
    st.dictionaries(st.sampled_from(["at", "what", "counts", "program"]), values),
)
def test_a_probe_message_is_read_or_refused(kind, fields):
    with contextlib.suppress(msgspec.DecodeError):
        assert isinstance(messages.decode(json.dumps({"type": kind, **fields}).encode()).at, float)


@settings(max_examples=300)
@given(st.data())
def test_a_torn_journal_still_gives_every_report(tmp_path_factory, data):
    """Damages the journal as a crash or a full disk would: any part is missing, or replaced by zeros or noise."""
    text = JOURNAL.read_bytes()
    start = data.draw(st.integers(0, len(text)))
    end = data.draw(st.integers(start, len(text)))
    path = tmp_path_factory.getbasetemp() / "torn.jsonl"
    path.write_bytes(text[:start] + data.draw(st.binary(max_size=4)) + b"\n" + text[end:])
    timeline = Timeline([read_journal(path)])
    assert account(timeline, running=False) and "</html>" in page(timeline, running=False)
    assert len(timeline.lives) >= text[: text.rfind(b"\n", 0, start) + 1].count(b'"process_started"')
