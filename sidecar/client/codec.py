"""Between calls, results, errors and warnings, and their JSON."""

import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence, Set
from typing import Any

import msgspec
import torch

from sidecar.errors import EngineStateError, ErrorInfo, InternalError, RequestError, Unavailable
from sidecar.media.decoding import as_text
from sidecar.notices import warn
from sidecar.protocol.call import Call
from sidecar.protocol.control import AbortRequest, FlushCache
from sidecar.protocol.generate import Generate
from sidecar.protocol.scoring import Logprobs

_DATA, _WARNINGS, _END = b"data: ", b": warnings ", b"data: [DONE]"
_MAX_DEPTH = 3  # of images in a call: prompts, videos, frames


async def read_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[Any]:
    """Server-sent events. A library's reader of lines would also split a text at U+2028."""
    rest, has_ended = bytearray(), False
    async for chunk in chunks:
        rest += chunk
        if b"\n" not in chunk:
            continue
        *lines, rest = rest.split(b"\n")
        for line in lines:
            if line == _END:
                has_ended = True
            elif line.startswith(_WARNINGS):
                _repeat_warnings(line.removeprefix(_WARNINGS))
            elif line.startswith(_DATA):
                if error := (event := _decode(line.removeprefix(_DATA))).get("error"):
                    raise _error_from(error)
                yield event
    if not has_ended:
        raise Unavailable("the server's stream broke off")


def result_of(call: Call[Any], headers: Mapping[str, str], body: bytes) -> Any:
    if isinstance(call, AbortRequest):
        return int(headers["sidecar-aborted"])
    return body.decode() if isinstance(call, FlushCache) else call.from_body(_decode(body))


def _decode(data: bytes | bytearray) -> Any:
    try:
        content = msgspec.json.decode(data)
    except msgspec.DecodeError:
        raise EngineStateError(f"the server did not answer in JSON: {data[:200]!r}") from None
    for reply in content if isinstance(content, list) else [content]:
        if isinstance(reply, dict) and "output_ids" in reply:
            _restore_tuples(reply["meta_info"])
    return content


def _restore_tuples(meta_info: dict[str, Any]) -> None:
    """JSON has made lists of a reply's `(logprob, token, None)`."""
    for key, rows in meta_info.items():
        if key.endswith("_token_logprobs"):
            rows[:] = map(tuple, rows)
        elif key.endswith("_logprobs"):
            rows[:] = [row and [*map(tuple, row)] for row in rows]


def check(status: int, headers: Mapping[str, str], refusal: bytes) -> None:
    _repeat_warnings(headers.get("sidecar-warnings", "[]"))
    if status == 200:
        return
    try:
        problem = _error_from(json.loads(refusal)["error"])
    except (ValueError, KeyError, TypeError):
        problem = InternalError(f"HTTP {status}: {refusal[:200]!r}")
    raise problem


def _error_from(error: dict[str, Any]) -> Exception:
    return msgspec.convert(error["details"], ErrorInfo).error()


def _repeat_warnings(listed: str | bytearray) -> None:
    for message in json.loads(listed):
        warn(message)


def with_images_as_text(call: Any) -> Any:
    """A call's images and frames as base64, nested as the caller nested them."""
    if not isinstance(call, Generate | Logprobs):
        return call
    # Each source is kept, or a later one, such as an array's frame, could take its id.
    texts: dict[int, tuple[Any, str]] = {}

    def convert(given: Any, is_video: bool, depth: int) -> Any:
        if given is None:
            return None
        is_clip = is_video and getattr(given, "ndim", 0) == 4 and len(given) > 0
        if depth < _MAX_DEPTH and (is_clip or isinstance(given, list | tuple)):
            return [convert(each, is_video, depth + 1) for each in given]
        if id(given) not in texts:
            texts[id(given)] = given, as_text(given)
        return texts[id(given)][1]

    return msgspec.structs.replace(
        call,
        image_data=convert(call.image_data, False, 0),
        video_data=convert(call.video_data, True, 0),
    )


def as_body(call: Call[Any], **more: Any) -> bytes | None:
    """With Python's own writer, which keeps infinities and NaN for the engine to judge."""
    fields = given_fields(call) | more
    pairs = (f"{json.dumps(name)}:{as_json(name, value)}" for name, value in fields.items())
    return None if call.METHOD == "GET" else f"{{{','.join(pairs)}}}".encode()


def as_query(call: Call[Any]) -> dict[str, str]:
    return {
        name: value if isinstance(value, str) else as_json(name, value)
        for name, value in given_fields(call).items()
    }


def given_fields(call: Call[Any]) -> dict[str, Any]:
    fields = msgspec.structs.asdict(call)
    return {name: value for name, value in fields.items() if value is not None}


def as_json(name: str, value: Any) -> str:
    try:
        return json.dumps(
            _with_plain_keys(value) if name == "sampling_params" else value,
            default=_as_builtin,
            separators=(",", ":"),
        )
    except (TypeError, ValueError, RecursionError) as problem:
        raise RequestError(f"{name} cannot be sent as JSON: {problem}") from None


def _with_plain_keys(params: Any) -> Any:
    """`logit_bias` may be keyed by numpy's or torch's integers."""
    if isinstance(params, list | tuple):
        return [*map(_with_plain_keys, params)]
    if isinstance(params, Mapping) and isinstance(bias := params.get("logit_bias"), Mapping):
        keys = [key.tolist() if hasattr(key, "tolist") else key for key in bias]
        return {**params, "logit_bias": dict(zip(keys, bias.values(), strict=True))}
    return params


def _as_builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
        return list(value)
    if callable(value):
        raise TypeError("a server runs only what custom_logit_processors names at its start")
    raise TypeError(f"it holds a {type(value).__name__}")
