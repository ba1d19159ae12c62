"""What is read from a command's shell scripts."""

import os

import pytest

from rankwarden.inside.patching import BOOT_FOLDER, BOOT_FOR_EMPTY
from rankwarden.system.shell_scripts import in_place_of_empty_pythonpath, text_of, uses_path_of


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("PYTHONPATH=$PYTHONPATH:src", BOOT_FOR_EMPTY),
        ('PYTHONPATH="src:${PYTHONPATH:-}"', BOOT_FOR_EMPTY),
        ('echo "path: ${PYTHONPATH:-none}"', BOOT_FOR_EMPTY),
        ('PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}src"', BOOT_FOLDER),
        ('if [[ -n "${PYTHONPATH}" ]]; then\n PYTHONPATH=${PYTHONPATH}:a\nelse\n PYTHONPATH=a\nfi', BOOT_FOLDER),
        ('if [ -z "$PYTHONPATH" ]; then PYTHONPATH=a; fi; PYTHONPATH=b:$PYTHONPATH', None),
        (": ${PYTHONPATH:=.}", None),
    ],
)
def test_what_stands_for_an_empty_pythonpath(text, value):
    assert in_place_of_empty_pythonpath(text) == value


def test_scripts_are_followed_through_cycles_but_not_into_comments_or_pipes(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "train").write_text("#!/bin/sh\n# bash old.sh\n. ./settings; now=$(date)\nbash -e tools/a.sh ${1}")
    (tmp_path / "old.sh").write_text("OLD")
    (tmp_path / "settings").write_text("SETTINGS; source pipe")
    (tmp_path / "tools/a.sh").write_text('source "${HERE}/b"')
    (tmp_path / "tools/b").write_text("INNERMOST; sh train")
    os.mkfifo(tmp_path / "pipe")
    text = text_of(["./train"], str(tmp_path))
    assert [text.count(word) for word in ("OLD", "SETTINGS", "INNERMOST")] == [0, 1, 1]


def test_asking_whether_a_program_exists_does_not_use_its_path():
    assert not uses_path_of("torchrun", "command -v torchrun >/dev/null || exit")
    assert uses_path_of("torchrun", "srun `which torchrun` job.py")
