"""The kinds of build, and which one suits this machine's GPUs and toolkits."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

# A broken driver can block its tools for ever.
_TOOL_TIMEOUT_S: Final = 30


def output_of(*command: str) -> str:
    """What a tool prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=_TOOL_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return ""


def _nvidia_cards() -> list[str]:
    return output_of("nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader").splitlines()


def _amd_cards() -> list[str]:
    return [name for name in output_of("rocm_agent_enumerator").split() if name != "gfx000"]


def _apple_cards() -> list[str]:
    return ["Apple silicon"] if (sys.platform, platform.machine()) == ("darwin", "arm64") else []


def _vulkan_cards() -> list[str]:
    """Only separate cards count: an integrated or software device is seldom faster than the CPU."""
    pattern = r"deviceType\s*= PHYSICAL_DEVICE_TYPE_DISCRETE_GPU\s+deviceName\s*= (.+)"
    return re.findall(pattern, output_of("vulkaninfo", "--summary"))


@dataclass(frozen=True)
class Gpu:
    cmake_flag: str
    compiler: str
    toolkit: str
    cards: Callable[[], list[str]]
    # The variable that names the toolkit's folder, and the folder that its installer uses.
    home: tuple[str, str] | None = None

    def compiler_path(self) -> str | None:
        """Installers of CUDA and ROCm leave their compilers off PATH."""
        folders = [os.environ.get("PATH", os.defpath)]
        if self.home:
            folders.append(f"{os.environ.get(self.home[0]) or self.home[1]}/bin")
        return shutil.which(self.compiler, path=os.pathsep.join(folders))

    def environment(self) -> dict[str, str]:
        folder = Path(self.compiler_path() or self.compiler).parent
        return {"PATH": f"{os.environ.get('PATH', os.defpath)}{os.pathsep}{folder}"}

    def identity(self) -> tuple[list[str], str]:
        """ggml compiles for the cards that are present, and links to this version of the toolkit."""
        return sorted(set(self.cards())), output_of(self.compiler_path() or self.compiler, "--version")


# In order of preference.
GPUS: Final = {
    "cublas": Gpu(
        "-DGGML_CUDA=ON", "nvcc", "the CUDA toolkit", _nvidia_cards, ("CUDA_HOME", "/usr/local/cuda")
    ),
    "hipblas": Gpu("-DGGML_HIP=ON", "hipcc", "ROCm", _amd_cards, ("ROCM_PATH", "/opt/rocm")),
    "metal": Gpu("-DGGML_METAL=ON", "xcrun", "Xcode's command line tools", _apple_cards),
    "vulkan": Gpu("-DGGML_VULKAN=ON", "glslc", "the Vulkan SDK", _vulkan_cards),
}
BUILD_TYPES: Final = ("cpu", *GPUS)


def detect() -> tuple[str, str]:
    """The build type for this machine, and the reason for it."""
    missing: list[str] = []
    for name, gpu in GPUS.items():
        cards, compiler = gpu.cards(), gpu.compiler_path()
        if cards and compiler:
            return name, f"found {cards[0]} and {gpu.toolkit}"
        if cards:
            missing.insert(0, f"found {cards[0]}, but not `{gpu.compiler}`; install {gpu.toolkit} to use it")
        elif compiler:
            missing.append(f"found {gpu.toolkit}, but no card for it")
    return "cpu", missing[0] if missing else "found no GPU"
