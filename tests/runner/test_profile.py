import gzip
import json

import pytest

import sidecar
from tests.tiny import GREEDY


def count_events(trace, name):
    with gzip.open(trace) as file:
        return sum(event.get("name") == name for event in json.load(file)["traceEvents"])


def test_a_profile_holds_the_steps_that_were_asked_for(start, tiny, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine = start(tiny, disable_cuda_graph=True)
    with pytest.raises(sidecar.EngineStateError, match="no profile is running"):
        engine.stop_profile()
    with pytest.raises(sidecar.RequestError, match="did you mean 'num_steps'"):
        engine.start_profile(steps=3)
    for options, num_steps in [({}, 8), ({"start_step": 2, "num_steps": 3}, 3)]:
        engine.start_profile("traces", **options)
        with pytest.raises(sidecar.EngineStateError, match="running already"):
            engine.start_profile()
        engine.generate("a", GREEDY)
        trace = engine.stop_profile()
        assert trace.startswith(str(tmp_path.resolve()))
        assert count_events(trace, "aten::linear") == 8 * num_steps  # four in each of two layers
        if device == "cuda":
            assert count_events(trace, "_sum_chunks") >= num_steps - 1
    tiny.assert_served_by(engine)
