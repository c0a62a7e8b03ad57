"""Files and batches, over a stand-in for the engine. The tests of each server run real ones."""

import asyncio
import codecs
import json
import shutil

import msgspec
import pytest
from starlette.exceptions import HTTPException

from sidecar.errors import RequestError, Unavailable
from sidecar.notices import warn
from sidecar.server.openai import batches
from sidecar.server.openai.batches import BatchBody, Batches, Endpoint
from sidecar.server.openai.files import FileStore, storage_folder
from sidecar.server.options import ServerOptions

URL = "/v1/completions"


class Body(msgspec.Struct):
    prompt: str


def line(custom_id, prompt="hi", **changes):
    request = {"custom_id": custom_id, "method": "POST", "url": URL, "body": {"prompt": prompt}}
    return json.dumps(request | changes, ensure_ascii=False).encode()


class Bench:
    def __init__(self, folder, **limits):
        self.files, self.is_down, self.num_hanging = FileStore(folder, **limits), False, 0
        self.batches = Batches(self.files, {URL: Endpoint(Body, self.answer)}, lambda: self.is_down)

    async def answer(self, body):
        if body.prompt == "full":
            raise Unavailable("no room")
        if body.prompt == "warn":
            warn("careful")
        if body.prompt == "hang":
            self.num_hanging += 1
            try:
                await asyncio.Future()
            finally:
                self.num_hanging -= 1
        return {"text": body.prompt}

    async def start(self, *lines, ending=b"\n"):
        file = self.files.begin("in.jsonl", "batch")
        self.files.append(file, ending.join(lines))
        self.files.publish(file)
        return await self.batches.create(BatchBody(file.id, URL))

    def read(self, file_id):
        with self.files.open(file_id) as stream:
            return [*map(json.loads, stream)]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def ended(batch):
    await until(lambda: batch.status not in ("in_progress", "cancelling"))
    return batch


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "files")


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize("first", [b"", line("first")])
def test_a_bom_line_ends_and_blank_lines_are_fine(run, bench, ending, first):
    lines = [codecs.BOM_UTF8 + first, b" \t", line("a", "x\u2028y"), b"", line("b", "warn")]
    batch = run(ended(run(bench.start(*lines, ending=ending))))
    count = 2 + bool(first)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    assert batch.request_counts == batches.Counts(count, count, 0)
    *_, a, b = bench.read(batch.output_file_id)
    assert (a["custom_id"], a["response"]["body"], a["error"]) == ("a", {"text": "x\u2028y"}, None)
    assert b["warnings"] == ["careful"] and "warnings" not in a


@pytest.mark.parametrize(
    "bad, custom_id, words",
    [
        (b"{", None, "not valid JSON"),
        (b"\xff", None, "not valid Unicode"),
        (b"[]", None, "not a JSON object"),
        (b'{"custom_id": "\\ud800"}', None, "not valid Unicode"),
        (line(3), None, "custom_id"),
        (line("a"), "a", "custom_id: an earlier line"),
        (line("c", url="/flush_cache"), "c", "url"),
        (line("c", method="GET"), "c", "method"),
        (line("c", body={"prompt": "", "stream": True}), "c", "stream"),
        (line("c", prompt=1), "c", "prompt"),
    ],
)
def test_a_bad_line_fails_alone_by_number(run, bench, bad, custom_id, words):
    batch = run(ended(run(bench.start(line("a"), b"", bad, line("b")))))
    assert (batch.status, batch.request_counts) == ("completed", batches.Counts(3, 2, 1))
    assert [each["custom_id"] for each in bench.read(batch.output_file_id)] == ["a", "b"]
    (record,) = bench.read(batch.error_file_id)
    assert (record["custom_id"], record["response"]["status_code"]) == (custom_id, 400)
    error = record["error"]
    assert error["line"] == 3 and error["message"].startswith("line 3: ")
    assert words in error["message"]


def test_lines_are_bounded_and_a_cancel_ends_them(run, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MAX_RUNNING_LINES", 3)
    bench = Bench(tmp_path / "files")
    batch = run(bench.start(line("done"), *(line(str(index), "hang") for index in range(9))))
    bench.files.remove(bench.files.get(batch.input_file_id))
    run(until(lambda: bench.num_hanging >= 3))
    run(asyncio.sleep(0.02))
    assert bench.num_hanging == 3
    assert bench.batches.cancel(batch.id).status == "cancelling"
    assert (run(ended(batch)).status, bench.num_hanging) == ("cancelled", 0)
    assert [each["custom_id"] for each in bench.read(batch.output_file_id)] == ["done"]
    run(bench.start(*(line(str(index), "hang") for index in range(3))))
    run(until(lambda: bench.num_hanging == 3))  # every request slot came back


def test_a_batch_that_never_ran_can_be_cancelled(run, bench):
    async def start_and_cancel():
        return await ended(bench.batches.cancel((await bench.start(line("a"))).id))

    batch = run(start_and_cancel())
    assert (batch.status, batch.output_file_id) == ("cancelled", None)


def test_a_batch_waits_for_room_but_not_for_a_dead_engine(run, bench):
    batch = run(bench.start(line("a", "full")))
    run(asyncio.sleep(0.1))
    assert (batch.status, batch.request_counts.failed) == ("in_progress", 0)
    bench.is_down = True
    assert run(ended(batch)).status == "failed"
    assert batch.errors["data"][0]["message"] == "no room"
    with pytest.raises(HTTPException, match="409"):
        bench.batches.cancel(batch.id)


def test_a_batch_expires(run, bench, monkeypatch):
    monkeypatch.setattr(batches, "_WINDOW_S", 0.01)
    batch = run(ended(run(bench.start(line("a", "hang")))))
    assert (batch.status, bench.num_hanging) == ("expired", 0)


def test_the_limits_of_batches(run, bench, monkeypatch):
    for name in ("MAX_LINES", "MAX_RUNNING_BATCHES", "MAX_KEPT_BATCHES"):
        monkeypatch.setattr(batches, name, 2)
    with pytest.raises(RequestError, match="more than 2 lines"):
        run(bench.start(*map(line, "abc")))
    with pytest.raises(RequestError, match="no requests"):
        run(bench.start(b" ", b" "))
    oldest = run(bench.start(line("a", "hang")))
    run(ended(run(bench.start(line("a")))))
    newest = run(bench.start(line("a", "hang")))
    assert [*bench.batches.kept] == [oldest.id, newest.id]
    with pytest.raises(HTTPException, match="429"):
        run(bench.start(line("a")))


def test_the_limits_of_files_count_outputs_too(run, tmp_path):
    bench = Bench(tmp_path / "files", max_files=3, max_bytes=500)
    batch = run(ended(run(bench.start(*map(line, "abc")))))
    assert batch.status == "failed" and "500 bytes" in batch.errors["data"][0]["message"]
    assert len(bench.read(batch.output_file_id)) == batch.request_counts.completed == 1
    with pytest.raises(HTTPException, match="413: the server keeps 3 files"):
        run(bench.batches.create(BatchBody(batch.input_file_id, URL)))
    for file in [*bench.files.published.values()]:
        bench.files.remove(file)
    assert not [*(tmp_path / "files").glob("file-*")]
    assert run(ended(run(bench.start(line("a"))))).status == "completed"


def test_a_later_server_has_the_files_and_batches_and_counts_them(run, bench):
    batch = run(ended(run(bench.start(line("a"), b"{"))))
    bench.files.remove(bench.files.get(batch.input_file_id))
    later = Bench(bench.files.folder, max_files=2)
    assert (later.batches.kept, later.files.published) == ({batch.id: batch}, bench.files.published)
    assert later.read(batch.output_file_id)[0]["response"]["body"] == {"text": "hi"}
    with pytest.raises(HTTPException, match="413"):
        later.files.begin("third", "batch")
    later.files.remove(later.files.get(batch.output_file_id))
    with pytest.raises(HTTPException, match="404"):
        bench.read(batch.output_file_id)


def test_a_killed_servers_results_are_recovered_and_a_live_ones_left_alone(run, bench, tmp_path):
    batch = run(bench.start(line("a"), line("b"), b"{", line("c", "hang")))
    run(until(lambda: bench.num_hanging and batch.request_counts.failed))
    assert not Bench(bench.files.folder).batches.kept
    left = shutil.copytree(bench.files.folder, tmp_path / "as a kill leaves it")
    with next(left.glob("*-output")).open("ab") as stream:
        stream.write(b'{"half": ')
    for later in (Bench(left), Bench(left)):
        found = later.batches.get(batch.id)
        assert (found.status, found.request_counts) == ("failed", batches.Counts(4, 2, 1))
        assert [each["custom_id"] for each in later.read(found.output_file_id)] == ["a", "b"]
        assert len(later.read(found.error_file_id)) == 1


def test_a_record_of_another_version_is_left_as_it_is(run, bench):
    batch = run(ended(run(bench.start(line("a")))))
    path = bench.files.folder / f"{batch.id}.json"
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.warns(UserWarning, match="version 2"):
        assert not Bench(bench.files.folder).batches.kept
    assert path.read_text() == newer


def test_by_default_servers_share_files_only_if_they_share_a_key():
    folders = [storage_folder(ServerOptions(api_key=key)) for key in (None, "s3cret", "b", "b")]
    assert len({*folders}) == 3 and "s3cret" not in str(folders[1])
    assert storage_folder(ServerOptions(trusted_network=True)) not in folders
