"""A server's own arguments. `docs/server.md` explains each one."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from sidecar.config import EngineConfig
from sidecar.errors import ConfigError, require_extra
from sidecar.protocol.parsing import parse_engine_config, parse_options
from sidecar.text.reasoning import ReasoningParserName
from sidecar.text.tool_formats import ToolCallParserName

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What `sidecar serve` takes beside the engine's arguments."""

    host: Annotated[str, msgspec.Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=0, le=65_535)] = 30_000
    api_key: str | None = None
    trusted_network: bool = False
    allowed_hosts: list[str] | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    tool_call_parser: ToolCallParserName | None = None
    reasoning_parser: ReasoningParserName | None = None
    max_body_bytes: _Positive = 256 * 2**20
    max_batch_size: Annotated[int, msgspec.Meta(ge=1, le=2**20)] = 2**16
    max_queued_requests: _Positive = 2**18
    drain_timeout: Annotated[float, msgspec.Meta(ge=0, le=86_400)] = 60
    profile_dir: str = "profiles"
    draft_head_dir: str = "draft_heads"
    file_storage_path: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    parent_pid: _Positive | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None:
            check_api_key(self.api_key)


def check_api_key(key: Any, name: str = "api_key") -> None:
    """An empty key, as from an unset shell variable, must not leave a server open."""
    if not (isinstance(key, str) and key and all("!" <= each <= "~" for each in key)):
        raise ConfigError(f"{name} must be printable ASCII without spaces, and not empty")


def parse_arguments(arguments: Mapping[str, Any]) -> tuple[EngineConfig, ServerOptions]:
    require_extra("server", "fastapi", "prometheus_client", "python_multipart", "uvicorn")
    own = ServerOptions.__struct_fields__
    ours = {key: value for key, value in arguments.items() if key in own}
    config = parse_engine_config(arguments, beside=own)
    if config.dp_size > 1:
        raise ConfigError(
            "a server is one replica, so it takes no dp_size; start one for each base_gpu_id, and "
            "give their URLs to sidecar.Router, or use sidecar.Engine(dp_size=...)"
        )
    return config, parse_options(ours, ServerOptions, "server argument", ConfigError)
