"""Libraries that note their rank or draw a number in a known line are preloaded, and each rank has its own value."""

import random

import pytest

PRINTS = """
import os
def rank_zero_only(function):
    return lambda *arguments: function(*arguments) if rank_zero_only.rank == 0 else None
rank_zero_only.rank = getattr(rank_zero_only, "rank", int(os.environ.get("LOCAL_RANK", 0)))
"""
STYLE = "from itertools import count\nfrom random import getrandbits\n_id_generator = count(getrandbits(24))\n"
IS_PRELOADED = "\nIS_PRELOADED = b'template' in open('/proc/self/cmdline', 'rb').read()\n"
POSITIONS = pytest.mark.parametrize("first", ["", "pass\n"], ids=["leading", "later"])


@pytest.fixture
def install(lab):
    lab.env["PYTHONPATH"] = str(lab / "site-packages")

    def write(**modules):
        for name, code in modules.items():
            lab.file(f"site-packages/{name.replace('__', '/')}/__init__.py", code + IS_PRELOADED)

    return write


def install_metrics(install, in_prints="", in_package=""):
    package = f"from .utilities.prints import rank_zero_only\n{in_package}"
    install(torchmetrics=package, torchmetrics__utilities="", torchmetrics__utilities__prints=PRINTS + in_prints)


def lines_of(lab, script, *flags):
    """An edit would drop what has been learnt, so the script is written once."""
    if not (lab / "job.py").exists():
        lab.file("job.py", script)
    job = lab.run("--nproc-per-node=2", *flags, "job.py")
    assert (job.status, job.events("warm_start_differs")) == (0, [])
    return [job.log(rank).read_text().splitlines() for rank in range(2)]


SHOWS_RANK = "import torchmetrics as metrics\nprint(metrics.rank_zero_only.rank, metrics.IS_PRELOADED)"


@POSITIONS
def test_each_rank_notes_its_own_rank(lab, install, first):
    install_metrics(install)
    assert lines_of(lab, first + SHOWS_RANK, "--preload=torchmetrics") == [["0 True"], ["1 True"]]


@pytest.mark.parametrize(
    ("change", "on_rank_0"),
    [
        ({"in_package": "rank_zero_only(print)('hello')"}, ["hello"]),
        ({"in_package": "kept = rank_zero_only.rank"}, []),
        ({"in_prints": "is_first = os.environ['LOCAL_RANK'] == '0'"}, []),
    ],
    ids=["acts on it", "keeps it", "reads it in another line"],
)
def test_an_import_that_does_more_with_its_rank_is_left_out(lab, install, change, on_rank_0):
    install_metrics(install, **change)
    assert lines_of(lab, SHOWS_RANK, "--start=warm") == [[*on_rank_0, "0 False"], ["1 False"]]


def test_a_later_import_that_acts_on_the_rank_is_left_out_alone(lab, install):
    install_metrics(install)
    install(timm="import torchmetrics\ntorchmetrics.rank_zero_only(print)('hello')")
    script = f"import torchmetrics, timm\n{SHOWS_RANK}"
    assert lines_of(lab, script) == [["hello", "0 True"], ["1 True"]]


@pytest.mark.parametrize(("more", "is_preloaded"), [("", True), ("getrandbits(24)", False)], ids=["one draw", "two"])
def test_a_known_draw_is_made_when_the_script_imports_its_module(lab, install, more, is_preloaded):
    install(timm="import rich.console", rich="", rich__console="from rich import color, style")
    install(rich__color="", rich__style=STYLE + more)
    script = "import random, rich.color\nrandom.seed(1)\nimport timm\nprint(random.random(), timm.IS_PRELOADED)"
    expected = random.Random(1)
    for _ in range(1 + bool(more)):
        expected.getrandbits(24)
    assert lines_of(lab, script, "--preload=timm") == [[f"{expected.random()} {is_preloaded}"]] * 2


@POSITIONS
def test_the_libraries_under_a_lightning_that_cannot_be_preloaded_are_learnt(lab, install, first):
    install(lightning="import os, timm\nOWNER = os.getpid()", timm="")
    script = first + "import lightning\nprint(lightning.IS_PRELOADED, lightning.timm.IS_PRELOADED)"
    *_, last = (lines_of(lab, script) for _ in range(2 + bool(first)))
    assert last == [["False True"]] * 2
