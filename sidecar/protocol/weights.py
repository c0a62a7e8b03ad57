"""The calls that change or read weights and adapters. `interface.py` says what each does."""

from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

import msgspec

from sidecar.errors import WeightUpdateError
from sidecar.protocol.call import Call, Result, like

GROUP_NAME = "weight_update_group"
_Version = Annotated[str, msgspec.Meta(max_length=256)] | Annotated[int, msgspec.Meta(ge=0)]
Version = _Version | None
_Path = Annotated[str, msgspec.Meta(max_length=4096, pattern=r"^[^\x00]+$")]
_Name = Annotated[str, msgspec.Meta(min_length=1)]
_Text = Annotated[Any, like(str)]


class StatusCall(Call[str]):
    """A call whose result is a message, which its route sends as `{success, message}`."""

    REPLY: ClassVar = {"success": True}
    RESULT_KEY: ClassVar = "message"


class WeightUpdate(StatusCall, kw_only=True):
    """A call that writes the model's weights."""

    IDLE: ClassVar = {"selector": "all", "torch_empty_cache": False}

    load_format: str | None = None
    flush_cache: bool = True  # SGLang's clients send it; old KV is never hit, whatever it says
    weight_version: Version = None
    abort_all_requests: bool = False


class UpdateWeightsFromTensor(WeightUpdate):
    """Writes the tensors that come with the call."""

    named_tensors: Any = None
    partial: bool = False
    has_adapter: bool = False  # so that no loaded adapter is applied on top of the tensors


class UpdateWeightsFromDistributed(WeightUpdate):
    """Writes the tensors that rank 0 of a group broadcasts, in the order of `names`."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_name: str = GROUP_NAME
    partial: bool = False


class DiskStatus(TypedDict):
    """The result of an update from disk, with the number of requests left waiting."""

    success: bool
    message: str
    num_paused_requests: int


class UpdateWeightsFromDisk(Call[DiskStatus]):
    """Writes all weights from a checkpoint that the engine's machine can read."""

    IDLE: ClassVar = {
        "is_async": False, "torch_empty_cache": False, "keep_pause": False,
        "recapture_cuda_graph": False, "token_step": 0, "manifest": None,
    }  # fmt: skip

    model_path: _Text = None
    load_format: str | None = None
    flush_cache: bool = True
    weight_version: Version = None
    abort_all_requests: bool = False


class UpdateWeightVersion(Call[dict[str, Any]]):
    """Gives the weights another version, and changes nothing else about them."""

    new_version: _Version
    abort_all_requests: bool = True


class PullWeights(StatusCall):
    """Brings a folder on the server's machine to a version that a trainer has published."""

    local_checkpoint_dir: _Path
    source_dir: _Path
    target_version: Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class InitWeightsUpdateGroup(StatusCall):
    """Joins a trainer's process group, to receive its broadcasts."""

    ERROR: ClassVar = WeightUpdateError

    master_address: _Name
    master_port: Annotated[int, msgspec.Meta(ge=1, le=65_535)]
    rank_offset: Annotated[int, msgspec.Meta(ge=1)]  # rank 0 sends
    world_size: Annotated[int, msgspec.Meta(ge=2, le=2**20)]
    group_name: _Name = GROUP_NAME
    backend: Literal["nccl", "gloo"] = "nccl"
    timeout: Annotated[float, msgspec.Meta(gt=0, le=7 * 86_400)] = 600


class DestroyWeightsUpdateGroup(StatusCall):
    """Leaves a trainer's process group."""

    group_name: str = GROUP_NAME


class BeginWeightUpdate(StatusCall):
    """Holds generation back, so that an update may take many calls."""

    selector: str = "all"


class EndWeightUpdate(StatusCall):
    """Lets generation go on, if the update is whole or `partial`."""

    partial: bool = False


class UpdateDraftWeights(StatusCall):
    """Writes the tensors of the draft head."""

    IDLE: ClassVar = {"load_format": None, "weight_version": None}

    named_tensors: Any = None
    training_steps: Annotated[int, msgspec.Meta(ge=0, le=10**12)] | None = None


class VerifyWeights(Call[list[str]]):
    """For the names of the tensors that differ from the engine's. Nothing is written."""

    named_tensors: Any = None


class WeightsReport(TypedDict):
    """The result of `CheckWeights`. Only a checksum has the last two."""

    success: bool
    message: str
    ranks: NotRequired[list[dict[str, Any]]]
    per_engine_checksum: NotRequired[str]


class CheckWeights(Call[WeightsReport], tag="weights_checker"):
    """Hashes the weights, remembers or compares those hashes, or marks all tensors as lost."""

    IDLE: ClassVar = {
        "allow_quant_error": False, "skip_tensor_list": None, "selector": "all", "names": None,
    }  # fmt: skip

    action: Literal["checksum", "snapshot", "reset_tensors", "compare"] = "checksum"


class GetWeightsByName(Call[list[Any] | None]):
    """For a tensor's first rows, or None if there is no such tensor."""

    name: str
    truncate_size: int = 100


class AdapterCall(Call[dict[str, str]], kw_only=True):
    """A call whose result is the loaded adapters, and where each came from."""

    IDLE: ClassVar[dict[str, Any]] = {"lora_id": None}
    REPLY: ClassVar = {"success": True, "error_message": None}
    RESULT_KEY: ClassVar = "loaded_adapters"

    lora_name: _Text = None
    weight_version: Version = None


class LoadLoraAdapter(AdapterCall):
    """Serves an adapter from a path that the engine's machine can read."""

    lora_path: _Text = None
    pinned: bool = False  # SGLang's clients send it; no adapter is ever evicted


class LoadLoraAdapterFromTensors(AdapterCall):
    """Serves an adapter from the tensors that come with the call."""

    IDLE: ClassVar = dict.fromkeys(("added_tokens_config", "expected_checksums", "load_format"))

    named_tensors: Any = None
    config_dict: Annotated[Any, like(dict[str, Any])] = None
    pinned: bool = False


class UnloadLoraAdapter(AdapterCall):
    """Drops an adapter after earlier requests."""


class ModelCall(Call[Result]):
    """A call with the trainer's module. That stays in its process, where it becomes tensors."""

    model: Any


class UpdateWeightsFromModel(ModelCall[str]):
    """Writes all weights from the module."""

    bucket_bytes: int
    weight_version: str | None


class VerifyModel(ModelCall[list[str]]):
    """For the names of the module's tensors that differ from the engine's."""


class CheckModel(ModelCall[None]):
    """Refuse a module that an update would refuse, without reading its tensors."""


# In HTTP and ZMQ, their `named_tensors` travel beside them, as files or as CUDA IPC handles.
TensorCall = (
    UpdateWeightsFromTensor | UpdateDraftWeights | VerifyWeights | LoadLoraAdapterFromTensors
)
WeightCall = (
    TensorCall | UpdateWeightsFromDistributed | UpdateWeightsFromDisk | InitWeightsUpdateGroup
    | DestroyWeightsUpdateGroup | BeginWeightUpdate | EndWeightUpdate | GetWeightsByName
    | LoadLoraAdapter | UnloadLoraAdapter | UpdateWeightVersion | CheckWeights
)  # fmt: skip
