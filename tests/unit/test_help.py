"""What `--help` lists, and in which words."""

import re

import pytest
from click.testing import CliRunner

from rankwarden.commands import cli
from rankwarden.commands.help_sections import LEFT_OVER, OPTIONS
from rankwarden.plan.keys import flag_of, keys_of
from rankwarden.plan.settings import Settings

STARTERS = ["run", "up", "exec", "slurm run", "slurm up"]


def help_of(command):
    result = CliRunner().invoke(cli, [*command.split(), "--help"], terminal_width=80)
    assert result.exit_code == 0
    return result.output


def listed_by(command):
    return re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_of(command), re.MULTILINE)


@pytest.mark.parametrize("command", ["", *STARTERS])
def test_everything_is_under_a_heading_and_no_summary_is_cut(command):
    assert f"\n{LEFT_OVER}:" not in help_of(command)
    assert not re.search(r"[a-z]\.\.\.$", help_of(command), re.MULTILINE)


def test_every_setting_is_listed_once_with_the_common_ones_first():
    assert listed_by("run")[:2] == ["--nproc-per-node", "--max-restarts"]
    known = [*keys_of(Settings), "help", "srun_args"]
    assert sorted(" ".join(OPTIONS.values()).split()) == sorted(known)
    assert sorted([*listed_by("slurm run"), "--detach"]) == sorted(map(flag_of, known))


@pytest.mark.parametrize(("command", "flag"), [("up", "--no-python"), ("exec", "--detach"), ("run", "--max-requeues")])
def test_an_option_that_is_of_no_use_to_a_command_is_left_out(command, flag):
    assert flag not in listed_by(command)


@pytest.mark.parametrize("command", [*STARTERS, *cli.list_commands(None)])
def test_the_words_of_the_architecture_stay_out(command):
    text = re.sub(r"--[\w-]+", "", help_of(command))
    assert not re.findall(r"\b(probe|template|stage|group|guardian|stillness|victim|unit's|board)s?\b", text)


def test_no_limit_of_the_machine_is_shown():
    assert not re.search("[0-9]{10}", help_of("logs"))


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("train.py", "run train.py"),
        ("--nproc_per_node=2 train.py 'a b'", "run --nproc_per_node=2 train.py 'a b'"),
        ("-m train", "run -m train"),
        ("job.toml", "up job.toml"),
        ("--detach job.toml", "up --detach job.toml"),
        ("--grace 5 train.py job.toml", "run --grace 5 train.py job.toml"),
        ("train.sh", "exec -- bash train.sh"),
        ("list", "ls"),
        ("kill train", "stop train"),
        ("help", "--help"),
        ("--json ls", None),
        ("--max-restarts 3 run train.py", None),
        ("nonsense", None),
    ],
)
def test_a_line_without_a_command_is_refused_with_the_one_that_was_meant(line, meant):
    result = CliRunner().invoke(cli, line)
    assert result.exit_code == 2
    assert re.findall("Did you mean `rankwarden (.*)`", result.output) == ([meant] if meant else [])
