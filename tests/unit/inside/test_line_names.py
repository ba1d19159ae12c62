"""Which native function a thread is in, from its innermost frame."""

import sys

import pytest

from rankwarden.inside.stacks import names_of_call

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="instructions have no columns")


class Tensor:
    def __getattr__(self, name):
        return lambda *_: self

    def tofile(self, *_):
        return names_of_call(sys._getframe(1))

    item = tofile

    def __bool__(self):
        self.names = names_of_call(sys._getframe(1))
        return True


def test_calls_that_have_returned_are_left_out():
    weights = Tensor()
    writing = weights.cpu().numpy().tofile(int("3"))
    reading = list(weights.item())
    assert (writing, reading) == (["tofile"], ["weights", "item"])


def test_where_it_is_in_no_call_the_whole_line_counts():
    loss = Tensor()
    if loss.any():
        assert loss.names == ["loss", "any"]
