"""Turns one row of a dataset into its samples: by `generate`, or by running a program."""

import asyncio
import copy
from collections.abc import Coroutine, Iterable, Mapping
from functools import cached_property
from typing import Any

from sidecar.errors import ConfigError, EngineStateError, RequestError
from sidecar.interface import EngineInterface
from sidecar.lang import EngineBackend, Program
from sidecar.lang.program import RUN_KEYS
from sidecar.lang.state import derive_seed
from sidecar.protocol.generate import GenerateOptions
from sidecar.protocol.parsing import check_names
from sidecar.protocol.sampling_params import parse_sampling_params

_ROW_OPTIONS = ("image_data", "video_data", "lora_path")
_OPTIONS = [*GenerateOptions.__annotations__.keys() - {"rid", "session_params", "input_embeds"}]


class RowSampler:
    """What all rows are sampled with. Its coroutines run on one loop."""

    def __init__(
        self,
        engine: EngineInterface,
        params: Mapping[str, Any] | None,
        program: Program | None,
        template_variables: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        parse_sampling_params(params, 2**31, frozenset())  # so that a mistake fails once, and now
        check_names(options, () if program else _OPTIONS, "argument", RequestError)
        self._engine, self._params, self._program = engine, dict(params or {}), program
        self._variables, self._options = template_variables, {"return_logprob": True, **options}
        if program is not None:
            if not isinstance(program, Program):
                raise ConfigError(f"program must be made by lang.function, not {program!r:.60}")
            _check_for_a_program(self._params)
            self._backend = EngineBackend(engine, chat_template_kwargs=template_variables)

    async def sample(self, index: int, row: Any) -> list[Any]:
        """Replies, or the states of a program's runs."""
        calls = self._calls(row)
        if self._program:
            if isinstance(row, Mapping) and row.get("lora_path") is not None:
                raise RequestError("a program samples without an adapter", "lora_path")
            calls = [each for each in calls for _ in range(_check_for_a_program(each))]
        for place, each in enumerate(calls):
            seed = derive_seed(each.get("sampling_seed"), index, place)
            calls[place] = each | {"sampling_seed": seed}
        if program := self._program:
            for each in calls:
                each.pop("n", None)
            runs = (program.async_run(row, backend=self._backend, **each) for each in calls)
            return await all_or_none(runs)
        arguments = self._arguments(row)
        answers = await all_or_none(self._generate(arguments, each) for each in calls)
        return [reply for each in answers for reply in each]

    def _calls(self, row: Any) -> list[dict[str, Any]]:
        """The sampling parameters of each call. A row may have its own, or one for each sample."""
        own = row.get("sampling_params") if isinstance(row, Mapping) else None
        listed = own if isinstance(own, list) else [own or {}]
        if not (listed and all(isinstance(each, Mapping) for each in listed)):
            raise RequestError("a row's sampling_params is a dict, or a list of dicts")
        common = self._params | {"n": 1} if listed is own else self._params
        # A table gives each row every key, as None where the row had no value.
        return [common | {k: v for k, v in each.items() if v is not None} for each in listed]

    def _arguments(self, row: Any) -> dict[str, Any]:
        fields = row if isinstance(row, Mapping) else {"prompt": row}
        prompt = fields.get("prompt")
        prompt = prompt.tolist() if prompt is not None and hasattr(prompt, "tolist") else prompt
        options = self._options | {k: fields[k] for k in _ROW_OPTIONS if fields.get(k) is not None}
        match prompt:
            case str():
                return options | {"prompt": prompt}
            case [int(), *_]:
                return options | {"input_ids": prompt}
            case [Mapping(), *_]:
                return options | {"input_ids": self._templated(prompt)}
        raise RequestError(
            'a row is a text, token ids or chat messages, or a dict with one as its "prompt", not '
            f"{row!r:.80}"
        )

    def _templated(self, messages: Any) -> list[int]:
        try:
            return self._tokenizer.apply_chat_template(
                [*messages], add_generation_prompt=True, return_dict=False, **self._variables
            )
        except Exception as problem:
            raise RequestError(f"the chat template refused the row: {problem}") from problem

    @cached_property
    def _tokenizer(self) -> Any:
        """The caller's thread may pad with the shared one, which changes it."""
        return copy.deepcopy(self._engine.get_tokenizer())

    async def _generate(self, arguments: dict[str, Any], params: dict[str, Any]) -> list[Any]:
        answer: Any = await self._engine.async_generate(sampling_params=params, **arguments)
        replies = answer if isinstance(answer, list) else [answer]
        for reason in (each["meta_info"]["finish_reason"] for each in replies):
            if reason["type"] == "abort":
                raise EngineStateError(f"a sample was ended: {reason['message']}")
        return replies


def _check_for_a_program(params: Mapping[str, Any]) -> int:
    """Return the number of runs."""
    check_names(params, (*RUN_KEYS, "n"), "sampling parameter of a program", RequestError)
    return parse_sampling_params({"n": params.get("n")}, 1, frozenset()).n


async def all_or_none(works: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """As `asyncio.gather`, but the first error ends the others."""
    tasks = [*map(asyncio.create_task, works)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
