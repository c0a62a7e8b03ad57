"""A decoder on our own layers, as data: the blocks of each layer, and what surrounds them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeGuard, TypeVar

from sidecar.kv_cache.layout import CacheSpec
from sidecar.models.blocks.attention import Attention
from sidecar.models.blocks.block import Block
from sidecar.models.blocks.latent_attention import LatentAttention
from sidecar.models.blocks.per_layer_inputs import PerLayerInputs
from sidecar.models.layout import Parameter, Renames, plain

_Kind = TypeVar("_Kind")


def is_attention(block: Block) -> TypeGuard[Attention | LatentAttention]:
    return isinstance(block, Attention | LatentAttention)


class Sublayer(NamedTuple):
    """Adds `output_norm(block(norm(stream)))` to the residual stream."""

    norm: str | None
    block: Block
    output_norm: str | None = None


class Layer(NamedTuple):
    """One module in a model's `layers`."""

    sublayers: tuple[Sublayer, ...]
    scalar: str | None = None  # a weight that then multiplies the whole stream

    @property
    def blocks(self) -> list[Block]:
        return [block for each in self.sublayers for block in each.block.leaves()]

    @property
    def attention(self) -> Attention | LatentAttention | None:
        return next(filter(is_attention, self.blocks), None)

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [each for block in self.blocks for each in block.cache_specs]

    def parameters(self, path: str, hidden: int) -> list[Parameter]:
        def norms(name: str | None) -> list[Parameter]:
            return [plain(f"{path}.{name}.weight", hidden)] if name else []

        found = [
            parameter
            for norm, block, output_norm in self.sublayers
            for parameter in (*norms(norm), *block.parameters(path), *norms(output_norm))
        ]
        return found + ([plain(f"{path}.{self.scalar}", 1)] if self.scalar else [])


@dataclass(frozen=True)
class Architecture:
    """The defaults are Llama's."""

    layers: tuple[Layer, ...]
    norm_eps: float
    norm_offset: float = 0.0  # is added to each norm's weight
    turns_part: bool = False  # whether rope follows `partial_rotary_factor`
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    embedding_scale: float = 1.0
    input_scale: float = 1.0  # also of the embeddings that a caller gives
    takes_embeddings: bool = True
    per_layer_inputs: PerLayerInputs | None = None
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    unused: tuple[str, ...] = ()  # how the names start of what checkpoints have beside the model
    renames: Renames = ()
    fused_modules: tuple[str, ...] = ()  # see `Layout`

    @property
    def kv_sources(self) -> dict[int, int]:
        """For each layer that reads an earlier one's keys and values: that layer."""
        sources = enumerate(getattr(each.attention, "source", None) for each in self.layers)
        return {index: source for index, source in sources if source is not None}

    def blocks(self, kind: type[_Kind]) -> list[_Kind]:
        return [x for layer in self.layers for x in layer.blocks if isinstance(x, kind)]

    def mapped(self, change: Callable[[Block], Block]) -> "Architecture":
        """With each sublayer's block changed."""
        layers = (
            Layer(tuple(each._replace(block=change(each.block)) for each in sublayers), scalar)
            for sublayers, scalar in self.layers
        )
        return replace(self, layers=(*layers,))
