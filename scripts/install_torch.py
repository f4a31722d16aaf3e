"""Install PyTorch's CPU build where PyPI's would be 5 GB of CUDA that nothing can use.

`make` runs this before it installs fedloom, so it needs only the standard library. Wherever it
installs nothing, pip goes on to take PyTorch from its usual index.
"""

import importlib.metadata
import platform
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
PIP = [sys.executable, "-m", "pip"]
# A driver's files: on plain Linux, on a Jetson, and under WSL.
NVIDIA = (
    "proc/driver/nvidia",
    "dev/nvidiactl",
    "etc/nv_tegra_release",
    "usr/lib/wsl/lib/libcuda.so",
)
# The device alone says little: every laptop with AMD graphics has it.
ROCM = "dev/kfd", "opt/rocm"

INTEL_MAC = (
    "fedloom needs a PyTorch that does not exist for Intel Macs: their last was 2.2. Use `docker "
    "compose up` there. On Apple silicon, this Python is an Intel build: delete .venv, and use an "
    "arm64 Python."
)


@dataclass(frozen=True)
class Host:
    system: str
    processor: str
    gpu: str | None
    own_index: bool
    torch: str | None  # the version that is installed


def find_gpu(root: Path = Path("/")) -> str | None:
    if any((root / path).exists() for path in NVIDIA):
        return "NVIDIA"
    return "AMD" if all((root / path).exists() for path in ROCM) else None


def has_own_index() -> bool:
    """Asks pip, which alone knows all its files and variables."""
    listed = subprocess.run([*PIP, "config", "list"], capture_output=True, errors="replace").stdout
    sources = "index-url|extra-index-url|find-links|no-index"
    return bool(re.search(rf"^(global|install|:env:)\.({sources})='[^']", listed, re.MULTILINE))


def this_host() -> Host:
    try:
        torch = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        torch = None
    return Host(platform.system(), platform.machine(), find_gpu(), has_own_index(), torch)


def takes_cpu_build(host: Host) -> bool:
    """On macOS and Windows, PyPI's own build has no CUDA."""
    other_build = host.torch and not host.torch.endswith("+cpu")  # torchvision has to match it.
    return host.system == "Linux" and not (host.gpu or host.own_index or other_build)


def requirements() -> list[str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    return [line for line in project["project"]["dependencies"] if line.startswith("torch")]


def install(host: Host, index: str = CPU_INDEX) -> None:
    if (host.system, host.processor) == ("Darwin", "x86_64") and not host.torch:
        sys.exit(INTEL_MAC)
    if host.gpu == "AMD" and not host.torch:
        print("PyPI's PyTorch cannot use an AMD GPU. docs/install.md says how to get one that can.")
    if not takes_cpu_build(host):
        return
    print("No GPU was found, so this takes PyTorch's CPU build.", flush=True)
    # PyTorch's index has stale copies of its dependencies, so those are left to PyPI. But beside
    # an installed torch, only the dependencies tell which torchvision fits.
    alone = [] if host.torch else ["--no-deps"]
    command = [*PIP, "install", "--quiet", "--index-url", index, *alone, *requirements()]
    if subprocess.run(command).returncode:
        print(f"{index} did not supply it. Going on with PyPI's build, which takes over 5 GB.")


if __name__ == "__main__":
    install(this_host())
