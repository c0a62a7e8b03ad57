"""Reads a GGUF file with the parts of transformers' loader.

The loader as a whole holds all tensors at once, and skips those that it has no name for.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sidecar.errors import ConfigError, name_some, require_extra
from sidecar.models.hf_config import read_spec
from sidecar.weights.checkpoint.gguf_config import ROPE_FACTORS, config_from, with_rope_factors
from sidecar.weights.names import WeightNames

_DAMAGED = "it is cut short or damaged"


class GgufFile:
    """A GGUF file's config, and its dequantized tensors under Hugging Face's names."""

    def __init__(self, file: Path) -> None:
        self.file = file
        with self._reading(), file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise ConfigError("it is neither a GGUF file nor a checkpoint's folder")
        require_extra("gguf", "gguf")
        with self._reading():
            from transformers.integrations.gguf import read_gguf_metadata

            metadata, stored_names = read_gguf_metadata(str(file), ("tokenizer.ggml.tokens",))
            self.config = config_from(metadata, stored_names)
            if ROPE_FACTORS in stored_names:
                factors = torch.from_numpy(self._dequantized(ROPE_FACTORS))
                self.config = with_rope_factors(self.config, factors)
            self._names = _hugging_face_names(self.config)
            if unknown := sorted({*stored_names} - {*self._names, ROPE_FACTORS}):
                raise ConfigError(f"the engine has no place for its {name_some(unknown)}")

    def check_whole(self) -> None:
        with self._reading():
            _ = self._table

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield them in float32, one at a time."""
        from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

        # Llama's files have the rows of each query and key head in another order.
        processor = TENSOR_PROCESSORS.get(self.config["model_type"], TensorProcessor)(self.config)
        with self._reading():
            for name in filter(self._names.__contains__, self._table):
                values = processor.process(weights=self._dequantized(name), name=name).weights
                yield self._names[name], torch.from_numpy(values)

    @cached_property
    def _table(self) -> dict[str, tuple[Any, ...]]:
        """Where each tensor lies. gguf's reader is dropped, as it has arrays for every token."""
        import gguf

        return {
            each.name: (each.data_offset, each.data.shape, each.data.dtype, each.tensor_type)
            for each in gguf.GGUFReader(self.file).tensors
        }

    def _dequantized(self, name: str) -> np.ndarray:
        import gguf

        offset, shape, dtype, quantization = self._table[name]
        stored = np.fromfile(self.file, dtype, np.prod(shape), offset=offset).reshape(shape)
        return gguf.dequantize(stored, quantization)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ImportError as problem:
            raise ConfigError(f"GGUF needs transformers 5.17 or later: {problem}") from problem
        except (ConfigError, OSError, NotImplementedError) as problem:
            raise ConfigError(f"cannot load {self.file}: {problem}") from problem
        except (ValueError, TypeError, LookupError, ArithmeticError, struct.error) as problem:
            raise ConfigError(f"cannot load {self.file}: {_DAMAGED} ({problem})") from problem


def _hugging_face_names(config: dict[str, Any]) -> dict[str, str]:
    """By each name in the file. The table is the one that transformers uses."""
    import gguf

    # The rope has no tensors, and an override may yet replace one that the engine lacks.
    spec = read_spec(config | {"rope_parameters": None}, lambda *_: None, is_embedding=False)
    architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(
        architectures[config["model_type"]], config["num_hidden_layers"]
    )
    names = WeightNames(spec.layout).parts
    return {table.get_name(name, (".weight", ".bias")) or name: name for name in names}
