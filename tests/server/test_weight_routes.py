"""The routes by which a trainer in another process labels, checks and publishes weights."""

import json
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from tests.server.calls import BINARY, call, num_unfinished, refusal, wait_for
from tests.server.threaded import ThreadedServer
from tests.tiny import GREEDY, SMALL, random_prompt

pytestmark = pytest.mark.xdist_group("weight_routes")

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def shared(tinies):
    with ThreadedServer(tinies("llama").path, **SMALL) as server:
        yield server


@pytest.fixture
def server(shared, tiny):
    shared.update_weights_from_disk(tiny.path)
    shared.continue_generation()
    return shared


def check(server, action):
    return call(server, "/weights_checker", {"action": action})


def waiting_sample(server, threads):
    """The pause keeps it from finishing before the test has acted."""
    server.pause_generation("in_place")
    sample = threads.submit(server.generate, None, GREEDY, random_prompt(9))
    wait_for(lambda: num_unfinished(server))
    return sample


@pytest.mark.parametrize("aborts", [True, False])
@pytest.mark.parametrize("way", ["weight_version", "weights_from_disk", "weights_from_tensor"])
def test_abort_all_requests(server, tiny, way, aborts):
    terms = {"abort_all_requests": aborts, "weight_version": "7"}
    request = {
        "weight_version": {"body": {"abort_all_requests": aborts, "new_version": "7"}},
        "weights_from_disk": {"body": terms | {"model_path": str(tiny.path)}},
        "weights_from_tensor": {
            "content": (tiny.path / "model.safetensors").read_bytes(),
            "headers": BINARY,
            "params": terms,
        },
    }
    with ThreadPoolExecutor() as threads:
        sample = waiting_sample(server, threads)
        assert call(server, f"/update_{way}", **request[way]).json()["success"]
        server.continue_generation()
        reason = sample.result()["meta_info"]["finish_reason"]
    assert reason["type"] == ("abort" if aborts else "length")
    assert server.generate("a", GREEDY)["meta_info"]["weight_version"] == "7"


def test_an_update_from_a_bad_path_aborts_nothing(server, tmp_path):
    with ThreadPoolExecutor() as threads:
        sample = waiting_sample(server, threads)
        body = {"model_path": str(tmp_path), "abort_all_requests": True}
        assert "config.json" in refusal(call(server, "/update_weights_from_disk", body), 400)
        server.continue_generation()
        assert sample.result()["meta_info"]["finish_reason"]["type"] == "length"


def test_a_flush_waits_as_long_as_it_is_told(server):
    stream = server.generate(None, GREEDY | {"max_new_tokens": 400}, [1], stream=True)
    next(stream)
    assert call(server, "/flush_cache?timeout=50").status_code == 200
    assert not num_unfinished(server)
    assert "timeout" in refusal(call(server, "/flush_cache?timeout=-1"), 400)


def test_the_checker_finds_what_a_sync_leaves_out_or_changes(server, tiny):
    tensors = tiny.model.state_dict()
    assert "snapshot" in refusal(check(server, "compare"), 400)
    checksum = check(server, "checksum").json()["per_engine_checksum"]
    for action in ("snapshot", "compare", "reset_tensors"):
        assert check(server, action).json()["success"]
    assert "no valid data" in refusal(call(server, "/generate", {"text": "a"}), 409)

    server.update_weights_from_tensor([each for each in tensors.items() if each[0] != NORM])
    assert refusal(check(server, "compare"), 400).endswith(f"no valid data: {NORM}")
    server.update_weights_from_tensor([(NORM, tensors[NORM] + 1e-6)])
    assert refusal(check(server, "compare"), 400).endswith(f"from the snapshot: {NORM}")
    assert check(server, "checksum").json()["per_engine_checksum"] != checksum

    server.update_weights_from_tensor([*tensors.items()])
    assert check(server, "compare").json()["success"]
    assert check(server, "checksum").json()["per_engine_checksum"] == checksum
    with server.handover(tiny.model):
        assert "released" in refusal(check(server, "compare"), 400)
    tiny.assert_served_by(server)
    assert "action" in refusal(check(server, "raw"), 400)


class Publisher:
    """Writes versions as slime does, and has the server pull and load them."""

    def __init__(self, server, tiny, folder):
        self.server, self.policies = server, {0: tiny}
        self.source, self.local = folder / "published", folder / "local"

    def _folder(self, version, policy):
        self.policies[version] = policy
        (folder := self.source / f"weight_v{version:06d}").mkdir(parents=True, exist_ok=True)
        return folder

    def whole(self, version, policy, **options):
        policy.model.save_pretrained(self._folder(version, policy), **options)

    def delta(self, version, policy, encoding="xor", checksum="adler32"):
        zstandard, blake3, xxhash = map(pytest.importorskip, ("zstandard", "blake3", "xxhash"))
        digest = {
            "adler32": lambda data: f"{zlib.adler32(data):08x}",
            "blake3": lambda data: blake3.blake3(data).hexdigest(),
            "xxh3-128": lambda data: xxhash.xxh3_128(data).hexdigest(),
        }[checksum]
        before, changes, sums = self.policies[version - 1].model.state_dict(), {}, {}
        for name, tensor in policy.model.state_dict().items():
            old, new = (each.numpy().ravel().view("u1") for each in (before[name], tensor))
            if not len(places := np.flatnonzero(old != new).astype("<u4")):
                continue
            listed = len(places).to_bytes(4, "little") + places.tobytes() + new[places].tobytes()
            packed = zstandard.compress((old ^ new).tobytes() if encoding == "xor" else listed)
            changes[name], sums[name] = np.frombuffer(packed, "u1"), digest(new.tobytes())
        folder = self._folder(version, policy)
        safetensors.numpy.save_file(changes, folder / "changes.safetensors", sums)
        terms = {
            "version": f"{version:06d}", "base_version": f"{version - 1:06d}",
            "delta_encoding": encoding, "compression_format": "zstd", "checksum_format": checksum,
        }  # fmt: skip
        index = {"metadata": terms, "weight_map": dict.fromkeys(changes, "changes.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder

    def pull(self, version):
        body = {"local_checkpoint_dir": str(self.local), "source_dir": str(self.source)}
        return call(self.server, "/pull_weights", body | {"target_version": version})

    def assert_arrives(self, version):
        assert (reply := self.pull(version)).status_code == 200, reply.text
        self.server.update_weights_from_disk(self.local)
        assert self.server.verify_weights(self.policies[version].model) == []


@pytest.fixture
def publisher(server, tiny, tmp_path):
    return Publisher(server, tiny, tmp_path)


def test_whole_checkpoints_replace_each_other(publisher, tiny):
    publisher.assert_arrives(0)
    publisher.whole(1, tiny.trained(1), max_shard_size="100KB")
    publisher.assert_arrives(1)
    shutil.rmtree(publisher.source)
    publisher.whole(1, tiny.trained(2))  # as a second run would
    publisher.assert_arrives(1)
    publisher.assert_arrives(0)


def test_deltas_apply_once_and_in_order(publisher, tiny):
    first = publisher.delta(1, tiny.trained(1), "xor", "xxh3-128")
    publisher.delta(2, tiny.trained(2), "overwrite", "blake3")
    with ThreadPoolExecutor() as threads:  # as servers that share the folder do
        assert {each.status_code for each in threads.map(publisher.pull, [2] * 4)} == {200}
    for version in (2, 1, 2):
        publisher.assert_arrives(version)
    shutil.rmtree(first)
    publisher.delta(3, tiny.trained(3))
    publisher.assert_arrives(3)
    publisher.whole(4, tiny.trained(4))
    publisher.delta(5, tiny.trained(5))
    publisher.assert_arrives(5)


def test_a_delta_from_another_base_leaves_nothing_to_load(publisher, server, tiny):
    publisher.policies[0] = tiny.trained(9)
    publisher.delta(1, tiny.trained(1))
    assert "fails its checksum" in refusal(publisher.pull(1), 400)
    loading = call(server, "/update_weights_from_disk", {"model_path": str(publisher.local)})
    assert "config.json" in refusal(loading, 400)
    publisher.policies[0] = tiny
    publisher.delta(1, tiny.trained(1))
    publisher.assert_arrives(1)


def test_deltas_are_not_applied_to_another_runs_version(publisher, tiny):
    publisher.delta(1, tiny.trained(1))
    publisher.assert_arrives(1)
    shutil.rmtree(publisher.source)
    publisher.delta(1, tiny)
    publisher.delta(2, tiny)  # it changes no tensor, so no checksum could tell
    publisher.assert_arrives(2)


def test_a_pull_expands_the_home_folder(publisher, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    publisher.local = "~/local"
    publisher.assert_arrives(0)


def test_a_refused_pull_changes_no_file(publisher, server, tiny):
    publisher.local.mkdir()
    (notes := publisher.local / "notes.json").write_text("mine")
    assert publisher.pull(0).json()["error"]["param"] == "local_checkpoint_dir"
    assert [*publisher.local.iterdir()] == [notes]
    notes.unlink()
    publisher.assert_arrives(0)
    assert publisher.pull(1).json()["error"]["param"] == "target_version"
    (publisher.delta(1, tiny.trained(1)) / "changes.safetensors").unlink()
    assert "changes.safetensors" in refusal(publisher.pull(1), 400)
    (publisher.source / "weight_v000002").symlink_to(publisher.local)
    assert "copied from" in refusal(publisher.pull(2), 400)
    server.update_weights_from_disk(publisher.local)
    tiny.assert_served_by(server)
    publisher.local /= "config.json"
    assert publisher.pull(0).json()["error"]["param"] == "local_checkpoint_dir"
