"""`sidecar check-env`: reports the installed packages and GPUs, and known conflicts among them."""

import importlib.metadata
import importlib.util
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from sidecar.version import __version__

# The ranges of pyproject.toml, which a tree on PYTHONPATH has no metadata for. "" is the base.
RANGES = {
    "": {
        "torch": ">=2.11", "transformers": ">=5.9,<6", "huggingface-hub": ">=1.0",
        "llguidance": ">=1.9", "msgspec": ">=0.22", "numpy": ">=1.26", "packaging": ">=23",
        "peft": ">=0.19", "psutil": ">=5.9", "pyzmq": ">=26", "safetensors": ">=0.6.1",
        "tqdm": ">=4.66",
    },
    "gpu": {"cuda-bindings": ">=12.9", "triton": ">=3.6", "torch-memory-saver": ">=0.0.10,<0.1"},
    "flashinfer": {"flashinfer-python": ">=0.6.11,<0.8"},
    "client": {"aiohttp": ">=3.11", "yarl": ">=1.17"},
    "server": {
        "fastapi": ">=0.133", "httptools": ">=0.6.3", "jinja2": ">=3.1",
        "prometheus-client": ">=0.20", "python-multipart": ">=0.0.18", "uvicorn": ">=0.35",
        "uvloop": ">=0.21",
    },
    "vision": {"pillow": ">=10.3"},
    "gguf": {"gguf": ">=0.19", "transformers": ">=5.17"},
    "hosted": {"anthropic": ">=0.77", "openai": ">=2"},
    "trl": {"trl": ">=1.20,<2"},
    "deepspeed": {"deepspeed": ">=0.20.3"},
    "slime": {"blake3": ">=1", "xxhash": ">=3.4", "zstandard": ">=0.22"},
}  # fmt: skip
TRL_WITH_KNOWN_HOOKS = ">=1.20,<1.22"
_ALSO_SHOWN = ("accelerate", "kernels", "sglang")
# No other variable is printed, as any may hold a secret.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "TRITON_INTERPRET",
)  # fmt: skip


def check_env() -> bool:
    """Print the report, and return whether it is free of conflicts."""
    gpus = [torch.cuda.get_device_properties(index) for index in range(_num_gpus())]
    packages = [name for ranges in RANGES.values() for name in ranges] + [*_ALSO_SHOWN]
    rows = {
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "sidecar": __version__,
        "CUDA": torch.version.cuda or "not in this build of torch",
        **({} if gpus else {"GPU": "none"}),
        **{
            f"GPU {index}": f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB, "
            f"compute capability {gpu.major}.{gpu.minor}"
            for index, gpu in enumerate(gpus)
        },
        **{name: _version(name) or "not installed" for name in packages},
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    conflicts = [*_package_conflicts(), *_path_conflicts(), *(_gpu_conflicts() if gpus else ())]
    print(*(f"{name:<24} {value}" for name, value in rows.items()), "", sep="\n")
    for note in _notes(gpus):
        print(f"note: {note}")
    print("\n".join(f"conflict: {each}" for each in conflicts) or "no known conflict")
    return not conflicts


def _package_conflicts() -> Iterator[str]:
    for extra, ranges in RANGES.items():
        user = f"the {extra} extra" if extra else "sidecar"
        if extra and not any(map(_version, ranges.keys() - RANGES[""].keys())):
            continue  # it is not installed, so its bounds on the base don't count
        for name, allowed in ranges.items():
            version = _version(name)
            if not (_is_within(version, allowed) if version else extra):
                yield f"{user} needs {name}{allowed}, and finds {version or 'none'}"
    if _version("sidecar"):
        yield "PyPI's sidecar is another project with the same import name: pip uninstall sidecar"


def _path_conflicts() -> Iterator[str]:
    package = Path(__file__).parents[1]
    for link in ("kernels", "integrations"):
        if not (package / link).is_dir():
            yield f"sidecar/{link} is no folder; clone or copy the tree with its symbolic links"
    for name in ("kernels", "trl", "deepspeed"):
        ours = package / name if name == "kernels" else package / "integrations" / name
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent == ours.resolve():
            yield f"{ours.resolve()} hides the package {name}; take its parent off the import path"


def _gpu_conflicts() -> Iterator[str]:
    if torch.version.hip:
        yield "this torch is for AMD GPUs, and sidecar runs on NVIDIA's or with device='cpu'"
    if importlib.util.find_spec("triton") is None:
        yield "a GPU needs triton: in sidecar's folder, pip install '.[gpu]'"
    if os.environ.get("TRITON_INTERPRET") == "1":
        yield "TRITON_INTERPRET=1 runs the kernels in Python, where no CUDA graph can capture them"


def _notes(gpus: list) -> Iterator[str]:
    if (trl := _version("trl")) and not _is_within(trl, TRL_WITH_KNOWN_HOOKS):
        yield f"TRL's hooks are known for trl{TRL_WITH_KNOWN_HOOKS}, and not for {trl}"
    if not gpus and Path("/proc/driver/nvidia").exists():
        yield "there is an NVIDIA driver, but torch finds no GPU, so engines run on the CPU"
    if any(gpu.major < 8 for gpu in gpus):
        yield "below compute capability 8.0, a GPU has no bfloat16"
    if gpus and importlib.util.find_spec("torch_memory_saver") is None:
        yield "enable_memory_saver needs torch-memory-saver, from the gpu extra"


def _num_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_within(version: str, allowed: str) -> bool:
    try:  # a nightly or a vendor's build counts as the release that it leads to
        return Version(version).base_version in SpecifierSet(allowed)
    except InvalidVersion:
        return False
