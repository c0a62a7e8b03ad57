"""Batches: a file of requests, which a background task answers line by line."""

import asyncio
import contextvars
import fcntl
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Annotated, Any, BinaryIO, ClassVar, Literal, NamedTuple

import msgspec
from starlette.exceptions import HTTPException

from sidecar.errors import RequestError, Unavailable
from sidecar.notices import collecting_warnings, warn
from sidecar.server.bodies import parse_body, parse_json, parsed
from sidecar.server.openai.fields import refusal
from sidecar.server.openai.files import File, FileStore
from sidecar.server.openai.records import Records, find, new_id, writing
from sidecar.server.responses import error_reply
from sidecar.text.encodings import wrong_encoding

MAX_LINES = 100_000
MAX_RUNNING_BATCHES = 64
MAX_KEPT_BATCHES = 10_000
MAX_RUNNING_LINES = 512  # of all batches together
_PREFIX = "batch_"
_STOPPED = "the server stopped; the lines that have no result were not answered"
_WINDOW_S = 24 * 3600
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.05, 2

_Metadata = dict[
    Annotated[str, msgspec.Meta(max_length=64)], Annotated[str, msgspec.Meta(max_length=512)]
]


class Endpoint(NamedTuple):
    """A route that a batch's lines can call: the type of its body, and its handler."""

    kind: type[msgspec.Struct]
    answer: Callable[[Any], Awaitable[Any]]


class BatchBody(msgspec.Struct):
    """The body of a request that creates a batch."""

    IDLE: ClassVar = {"output_expires_after": None}

    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings"]
    completion_window: Literal["24h"] = "24h"
    metadata: Annotated[_Metadata, msgspec.Meta(max_length=16)] | None = None


class Counts(msgspec.Struct):
    """How many lines a batch has, and how many have been answered."""

    total: int
    completed: int = 0
    failed: int = 0


class Batch(BatchBody, kw_only=True):
    """OpenAI's batch object, as clients get it and as it is stored."""

    id: str
    request_counts: Counts
    created_at: int
    in_progress_at: int
    expires_at: int
    object: str = "batch"
    status: str = "in_progress"
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: dict[str, Any] | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None

    def become(self, status: str) -> None:
        self.status = status
        setattr(self, f"{status}_at", int(time.time()))

    def fail(self, cause: Exception) -> None:
        self.errors = {"object": "list", "data": [_error(error_reply(cause)[1], None)]}
        self.become("failed")

    def result_file(self, kind: str) -> tuple[str, str, str]:
        """The name, purpose and id of a result file. A restarted server derives the same."""
        return f"{self.id}_{kind}.jsonl", "batch_output", f"file-{self.id[len(_PREFIX) :]}-{kind}"


class _Line(msgspec.Struct):
    """One request in a batch's input file."""

    custom_id: str
    url: str
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


class _Run(NamedTuple):
    """The open files and seen ids of a batch that is running."""

    batch: Batch
    source: BinaryIO
    outputs: File
    errors: File
    custom_ids: set[str]
    held: ExitStack  # the source, and the lock


class Batches:
    """Runs batches and keeps their records. A restart fails them, as the weights may differ."""

    def __init__(
        self, files: FileStore, endpoints: Mapping[str, Endpoint], is_down: Callable[[], bool]
    ) -> None:
        self._files, self._endpoints, self._is_down = files, endpoints, is_down
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._line_slots = asyncio.Semaphore(MAX_RUNNING_LINES)
        self._records = Records(files.folder, _PREFIX, Batch)
        self.kept: dict[str, Batch] = self._records.load()
        for name in [name for name, each in self.kept.items() if each.status == "in_progress"]:
            # If it is locked, or has just ended, it is another server's.
            with suppress(Unavailable), self._lock(batch := self.kept.pop(name)):
                if self._records.load(name) == {name: batch}:
                    self._recover(batch)
                    self.kept[name] = batch

    @property
    def are_running(self) -> bool:
        return bool(self._tasks)

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def create(self, body: BatchBody) -> Batch:
        files = self._files
        if files.get(body.input_file_id).purpose != "batch":
            raise refusal("input_file_id", "the file is a batch's output")
        total = await asyncio.to_thread(_count_requests, files.open(body.input_file_id))
        if len(self._tasks) >= MAX_RUNNING_BATCHES:
            raise HTTPException(429, f"{MAX_RUNNING_BATCHES} batches are running; try again later")
        now = int(time.time())
        batch = Batch(
            **msgspec.structs.asdict(body), id=new_id(_PREFIX), request_counts=Counts(total),
            created_at=now, in_progress_at=now, expires_at=now + _WINDOW_S,
        )  # fmt: skip
        with ExitStack() as held, ExitStack() as undo:
            source = held.enter_context(files.open(body.input_file_id))
            undo.callback(files.remove, outputs := files.begin(*batch.result_file("output")))
            undo.callback(files.remove, errors := files.begin(*batch.result_file("error")))
            held.enter_context(self._lock(batch))
            self._records.save(batch)
            undo.pop_all()
            run = _Run(batch, source, outputs, errors, set(), held.pop_all())
        # The request's context would collect warnings for a caller that has left.
        task = asyncio.create_task(self._run(run), context=contextvars.Context())
        task.add_done_callback(lambda _: self._finish(run))
        self._tasks[batch.id], self.kept[batch.id] = task, batch
        if len(self.kept) > MAX_KEPT_BATCHES:
            oldest = next(each for each in self.kept if each not in self._tasks)
            self._records.delete(self.kept.pop(oldest).id)
        return batch

    def get(self, batch_id: str) -> Batch:
        return find(self.kept, "batch", batch_id)

    def cancel(self, batch_id: str) -> Batch:
        batch = self.get(batch_id)
        if batch.status == "in_progress":
            if self._tasks[batch_id].cancel():
                batch.become("cancelling")
        elif not batch.cancelling_at:
            raise HTTPException(409, f"the batch has already ended: it is {batch.status}")
        return batch

    async def _run(self, run: _Run) -> None:
        async with asyncio.timeout(_WINDOW_S), asyncio.TaskGroup() as lines:
            for number, data in enumerate(run.source, 1):
                if not _is_blank(data):
                    await self._line_slots.acquire()
                    task = lines.create_task(self._answer_line(run, number, data))
                    task.add_done_callback(lambda _: self._line_slots.release())
                await asyncio.sleep(0)  # other clients get their turn

    def _finish(self, run: _Run) -> None:
        """Set a batch's last status. However it ended, it keeps the lines that it answered."""
        batch, task = run.batch, self._tasks.pop(run.batch.id)
        if task.cancelled() and batch.cancelling_at:
            batch.become("cancelled")
        elif task.cancelled():
            batch.fail(Unavailable(_STOPPED))
        elif (problem := task.exception()) is None:
            batch.become("completed")
        elif isinstance(problem, TimeoutError):
            batch.become("expired")
        else:
            cause: Any = problem.exceptions[0] if isinstance(problem, ExceptionGroup) else problem
            batch.fail(cause)
        with run.held:
            self._store(batch, run.outputs, run.errors)

    def _recover(self, batch: Batch) -> None:
        """Fail a batch whose server was killed, and publish the lines that it answered."""
        counts = batch.request_counts
        outputs, counts.completed = self._files.recover(*batch.result_file("output"))
        errors, counts.failed = self._files.recover(*batch.result_file("error"))
        batch.fail(Unavailable(_STOPPED))
        self._store(batch, outputs, errors)

    def _store(self, batch: Batch, outputs: File, errors: File) -> None:
        """Publish an ended batch. On a full disk its old record stays, for `_recover`."""
        batch.output_file_id, batch.error_file_id = (
            each.id if each.bytes else None for each in (outputs, errors)
        )
        try:
            with ExitStack() as steps:  # each runs whatever the others raise
                for file in (outputs, errors):
                    steps.callback(self._files.publish if file.bytes else self._files.remove, file)
            self._records.save(batch)
        except Unavailable as problem:
            warn(f"the end of {batch.id} is not stored: {problem}")

    @contextmanager
    def _lock(self, batch: Batch) -> Iterator[None]:
        """Mark a batch as running, for other servers. A killed server's lock is freed."""
        path = self._files.folder / f"{batch.id}.lock"
        with ExitStack() as held:
            with writing(path.parent):
                fcntl.flock(held.enter_context(path.open("wb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(path.unlink, missing_ok=True)
            yield

    async def _answer_line(self, run: _Run, number: int, data: bytes) -> None:
        record: dict[str, Any] = {"id": new_id("batch_req_"), "custom_id": None, "error": None}
        warnings: list[str] = []
        try:
            value = await parsed(data, partial(parse_json, what="the line"))
            if not isinstance(value, dict):
                raise RequestError("the line is not a JSON object")
            if isinstance(value.get("custom_id"), str):
                record["custom_id"] = value["custom_id"]
            with collecting_warnings(warnings):
                status, reply = 200, await self._answer(run, parse_body(value, _Line))
        except Unavailable:
            raise  # every later line would fail too
        except Exception as problem:
            status, reply = error_reply(problem)
            record["error"] = _error(reply, number)
        record["response"] = {"status_code": status, "request_id": record["id"], "body": reply}
        if warnings:
            record["warnings"] = [*dict.fromkeys(warnings)]
        has_failed, counts = status != 200, run.batch.request_counts
        line = msgspec.json.encode(record) + b"\n"
        self._files.append(run.errors if has_failed else run.outputs, line)
        counts.failed += has_failed
        counts.completed += not has_failed

    async def _answer(self, run: _Run, line: _Line) -> Any:
        if line.custom_id in run.custom_ids:
            raise refusal("custom_id", "an earlier line has the same")
        run.custom_ids.add(line.custom_id)
        if line.url != run.batch.endpoint:
            raise refusal("url", f"the batch's endpoint is {run.batch.endpoint}")
        if line.body.get("stream"):
            raise refusal("stream", "a batch's replies go to a file")
        endpoint, wait_s = self._endpoints[line.url], _FIRST_WAIT_S
        body = parse_body(line.body, endpoint.kind)
        while True:
            try:
                return await endpoint.answer(body)
            except Unavailable:
                if self._is_down():
                    raise
            await asyncio.sleep(wait_s)  # the queue is full
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)


def _error(reply: dict[str, Any], number: int | None) -> dict[str, Any]:
    error, place = reply["error"], f"line {number}: " if number else ""
    message = place + error["message"]
    return {"code": error["type"], "message": message, "param": error["param"], "line": number}


def _is_blank(line: bytes) -> bool:
    return not line.decode("utf-8-sig", "replace").strip()


def _count_requests(source: BinaryIO) -> int:
    count = 0
    with source:
        for number, line in enumerate(source, 1):
            if number == 1 and (cause := wrong_encoding(line)):
                raise refusal("input_file_id", f"the file {cause}")
            if number > MAX_LINES:
                raise refusal("input_file_id", f"the file has more than {MAX_LINES} lines")
            count += not _is_blank(line)
    if not count:
        raise refusal("input_file_id", "the file has no requests")
    return count
