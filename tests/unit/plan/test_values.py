import re
import signal
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwarden.plan import placeholders, values
from rankwarden.plan.errors import PlanError
from rankwarden.plan.keys import keys_of
from rankwarden.plan.settings import Settings, read_flags


@pytest.mark.parametrize(
    ("written", "seconds"),
    [(30, 30), ("1.5", 1.5), ("500ms", 0.5), (" 2 Min ", 120), ("1h30m", 5400), ("1 day 1s", 86401), ("0", 0)],
)
def test_durations(written, seconds):
    assert values.duration(written) == seconds


@pytest.mark.parametrize("written", ["", "-1", -1, "nan", float("inf"), "1h30", "2 weeks", "1,5s", True, [1], 10**400])
def test_what_is_no_duration(written):
    with pytest.raises(PlanError, match="expected a duration"):
        values.duration(written)


def test_sizes_signals_and_endpoints():
    assert [values.size(text) for text in ("64M", "1 GiB", "1.5kb", 4096)] == [2**26, 2**30, 1536, 4096]
    assert {values.signal_number(text) for text in ("term", "SIGTERM", " SigTerm", 15, "15")} == {signal.SIGTERM}
    assert [values.endpoint(text) for text in ("[::1]:80", "host", "")] == [("::1", 80), ("host", None), None]


anything = st.recursive(
    st.text() | st.text("0123456789.,:=[]e smhk-") | st.integers() | st.floats() | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@given(anything)
def test_any_value_of_any_setting_is_read_alike_twice_or_refused_with_a_message(value):
    for key in keys_of(Settings).values():
        try:
            assert key.reader.read(value) == key.reader.read(value)
        except PlanError as error:
            assert re.search("expected|is not known|command|shell", str(error))


@given(st.lists(st.sampled_from(["$", "{", "}", "local_rank", "rank", "x", " "])).map("".join))
def test_arguments_expand_as_under_torchrun(argument):
    expanded = placeholders.expand(placeholders.from_torchrun(argument), {"local_rank": "3"}.__getitem__)
    assert expanded == string.Template(argument).safe_substitute(local_rank=3)


def test_the_command_line_beats_pet_variables_which_beat_torchs_own():
    environ = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1", "PET_NUMA_BINDING": "node", "PET_NAME": "x"}
    assert read_flags({}, environ) == {"grace": 1}
    environ |= {"PET_SHUTDOWN_TIMEOUT": "2", "PET_STANDALONE": "1"}
    assert read_flags({}, environ) == {"grace": 2, "standalone": True}
    assert read_flags({"grace": "3"}, environ)["grace"] == 3


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("shutdown_timeout", "9999999999", {"grace": values.MAX_SECONDS}),
        ("local_ranks_filter", "-1", {"local_ranks_filter": (-1,)}),
        ("max_restarts", "1_000", {"max_restarts": 1000}),
        ("standalone", "-1", {"standalone": True}),
    ],
)
def test_numbers_that_torchrun_takes(name, written, expected):
    assert read_flags({}, {f"PET_{name.upper()}": written}) == expected
