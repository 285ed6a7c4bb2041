import json
import math

import pytest

from vramq.api import callers
from vramq.broker.errors import InputError, RateError
from vramq.broker.transport import json_codec
from vramq.service.models import Upload


def test_json_keeps_text_and_writes_infinity_as_a_number():
    value = {"a": ['\\"Infinity\\', "\udc80", math.inf, -math.inf], "b": Upload("lab", 1)}
    text = json_codec.encode(value)
    read = json.loads(text, parse_constant=pytest.fail)
    assert read == value | {"b": {"host": "lab", "offset": 1}}


def test_nesting_is_counted_outside_of_strings():
    def nested(depth):
        return ('{"a":[' * (depth // 2) + '"\\\\", "\\"[[[["' + "]}" * (depth // 2)).encode()

    assert json_codec.decode(nested(64))
    with pytest.raises(InputError, match="more than 64 levels"):
        json_codec.decode(nested(66))


def test_a_caller_gets_a_burst_and_then_a_steady_rate(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(callers.time, "monotonic", lambda: clock[0])
    flooder, other = callers.Allowance(), callers.Allowance()
    for number in (callers.BURST, callers.REQUESTS_PER_S):
        for _ in range(number):
            flooder.admit(0, is_warm=False)
        with pytest.raises(RateError, match="more than 200 requests a second"):
            flooder.admit(0, is_warm=False)
        other.admit(0, is_warm=False)
        clock[0] += 1


def test_one_callers_requests_hold_a_bounded_amount_of_memory(monkeypatch):
    clock = iter(range(0, 1000, 100))
    monkeypatch.setattr(callers.time, "monotonic", lambda: next(clock))
    caller = callers.Allowance()
    caller.admit(callers.LARGEST_SUBMISSION, is_warm=False)
    with pytest.raises(RateError, match="not done yet"):
        caller.admit(callers.LARGEST_SUBMISSION, is_warm=False)
    caller.release(callers.LARGEST_SUBMISSION)
    caller.admit(callers.LARGEST_SUBMISSION, is_warm=False)
