"""Job files and command lines at their limits. A pattern that is quadratic would take hours on these."""

import cProfile
import os
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwarden.plan import commands
from rankwarden.plan.errors import PlanError
from rankwarden.plan.jobfile import plan_file

MEGABYTE = 10**6
LONGEST = 32 * os.sysconf("SC_PAGESIZE") - 1
RANK = '[roles.a]\ncommand = "x"\n'


def plan(folder, content):
    (folder / "job.toml").write_text(content)
    return plan_file(str(folder / "job.toml"), {}, lambda kind: 1)


def with_command(text):
    return f"[roles.a]\ncommand = '''{text}'''"


REFUSED = {
    "one argument": (with_command("x " + "a" * MEGABYTE), "the kernel's limit"),
    "one argument in a list": (f"[roles.a]\ncommand = ['x', '{'a' * MEGABYTE}']", "the kernel's limit"),
    "one variable": (RANK + f"env.A = '{'a' * MEGABYTE}'", "the kernel's limit"),
    "many arguments": (with_command("a " * (MEGABYTE // 2)), "more than 10000 arguments"),
    "open placeholders": (with_command("${" * (MEGABYTE // 2)), "the kernel's limit"),
    "an open quote": (with_command('x "' + '\\"' * (MEGABYTE // 2)), "no closing quotation"),
    "an address": (RANK + f"ready.tcp = '{'${' * (MEGABYTE // 2)}'", "expected HOST"),
    "a URL": (RANK + f"ready.http = 'http://{'a' * MEGABYTE} b'", "expected a URL"),
    "a key in an inline table": ("a = {" + "a." * (MEGABYTE // 2) + "a = 1}", "nested too deeply"),
    "a key with tabs": ("a\t." * (MEGABYTE // 3) + "a = 1", "nested too deeply"),
    "a key in quotes": ('"=".' * (MEGABYTE // 4) + "a = 1", "nested too deeply"),
    "a number": (RANK + "count = 0x" + "f" * MEGABYTE, "1000 characters"),
    "a kind": (RANK + f"kind = '{'a' * MEGABYTE}'", "Choose from"),
    "a placeholder": (RANK + f"cwd = '${{{'a' * MEGABYTE}}}'", "is passed on as text"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_megabyte_is_refused_in_a_few_lines(tmp_path, case):
    content, message = REFUSED[case]
    with pytest.raises(PlanError) as raised:
        plan(tmp_path, content)
    assert len(str(raised.value)) < 2000
    assert message in str(raised.value)


def test_a_megabyte_of_blanks_is_read(tmp_path):
    assert plan(tmp_path, " " * MEGABYTE + RANK).roles


def test_many_dots_in_a_command_or_a_comment_are_no_nested_key(tmp_path):
    files = [f"shard{number}.tar" for number in range(500)]
    (role,) = plan(tmp_path, f"# {'a.' * 500}\n" + with_command("x\n" + " ".join(files))).roles
    assert role.command == ("x", *files)


def test_the_work_of_splitting_does_not_grow_with_the_length_of_a_word():
    def calls(length):
        with cProfile.Profile() as profile:
            commands.command(f"x {'a' * length} '{'b' * length}' \"{'c' * length}\"")
        return sum(each.callcount for each in profile.getstats())

    assert calls(10) >= calls(100_000)


def test_the_limit_on_an_argument_is_the_kernels(lab):
    for word in ("a" * LONGEST, "$$" * LONGEST):
        assert lab.run(lab.file("job.toml", f"[roles.a]\ncommand = ['true', '{word}']"), command="up").status == 0
    with pytest.raises(OSError, match="too long"):
        lab.call("true", "a" * (LONGEST + 1))
    with pytest.raises(PlanError, match="the kernel's limit"):
        commands.command(["true", "a" * (LONGEST + 1)])


def test_run_takes_any_command_line_that_the_kernel_does(lab):
    arguments = ["${" * (LONGEST // 2), "$" * LONGEST, *["a"] * 30_000]
    job = lab.run("--no-python", "sh", "-c", "echo $# ${#1}", "sh", *arguments)
    assert (job.status, job.stdout) == (0, f"30002 {LONGEST - 1}\n")


@settings(max_examples=1000)
@given(st.text(" \t\r\n\x0b'\"\\a#$", max_size=12))
def test_words_are_split_as_shlex_splits_them(line):
    def outcome(split):
        try:
            return list(split(line))
        except ValueError as error:
            return str(error).lower()

    assert outcome(commands.words_of) == outcome(shlex.split)
