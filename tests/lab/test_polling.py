"""Tests of eptilab.polling.wait_until."""

import pytest
from eptilab.errors import LabTimeoutError
from eptilab.polling import wait_until


def test_wait_until_returns_the_first_truthy_result():
    results = iter([None, [], ["first"], ["second"]])
    assert wait_until(lambda: next(results), "a result", interval=0) == ["first"]


def test_wait_until_error_contains_the_timeout_and_the_description():
    with pytest.raises(LabTimeoutError, match="after 0 s waiting for a result"):
        wait_until(lambda: False, "a result", timeout=0)
