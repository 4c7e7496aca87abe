import threading

import pytest

from wdsloader.basics.threads import BackgroundCalls


def test_background_calls_keep_their_order_and_the_caller_near():
    done = []
    with BackgroundCalls("wdsloader-test", 1, most_pending=2) as calls:
        for number in range(50):
            calls.start(done.append, number)
            assert len(done) >= number - 1
    assert done == list(range(50))
    assert "wdsloader-test" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("later_calls", [0, 5])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_background_call_s_failure_reaches_the_caller(later_calls, error):
    def fail():
        raise error

    with pytest.raises(error), BackgroundCalls("wdsloader-test", 2, most_pending=2) as calls:
        calls.start(fail)
        for _ in range(later_calls):
            calls.start(int)


def test_no_background_call_outlasts_the_caller_s_own_failure():
    is_failing, done = threading.Event(), []
    with pytest.raises(LookupError), BackgroundCalls("wdsloader-test", 1, most_pending=3) as calls:
        calls.start(is_failing.wait)
        calls.start(done.append, "last")
        is_failing.set()
        raise LookupError
    assert done == ["last"]
