import io
import json
import pickle
import sys
import types

import pytest

from vramq.client import pickles
from vramq.gpu_worker.job import call_pickles


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))

    def load(shared, own):
        (tmp_path / "shared").write_bytes(shared)
        (tmp_path / "own").write_bytes(own)
        (tmp_path / "list").write_text(json.dumps([f"{tmp_path}/shared", f"{tmp_path}/own"]))
        return call_pickles.load(str(tmp_path / "list"))

    return load


def test_arguments_stay_the_functions_own_objects_and_leave_its_payload_the_same(load):
    configs = [{"lr": 1}, {"lr": 2}]

    def index_of(config):
        return [each is config for each in configs].index(True)

    sent = [[*pickles.dumps(index_of, [((config,), {})])] for config in configs]
    assert sent[0][0] == sent[1][0]
    calls = [load(*payloads) for payloads in sent]
    assert [function(*args) for function, args, _ in calls] == [0, 1]


def test_a_stored_call_whose_positions_are_in_the_list_of_shared_objects_loads(load):
    shared, own = [[1], [2, 3]], io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj):
            return 1 if obj is shared[1] else None

    Pickler(own).dump(((shared[1],), {"start": 1}))
    assert load(pickle.dumps((sum, shared)), own.getvalue()) == (sum, ([2, 3],), {"start": 1})
