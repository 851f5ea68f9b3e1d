"""The hook with which pip, pipx, uv and `make dist` compile the attention kernel into llamayard's wheel."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "backends/llama/attention"


class AttentionKernel(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # The project is not on the path while it is built.
        try_build = runpy.run_path(str(Path(self.root, PACKAGE, "build.py")))["try_build"]
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            try_build()
        elif library := try_build(Path(self._scratch.name)):
            build_data["force_include"][str(library)] = f"{PACKAGE}/{library.name}"
            build_data["pure_python"] = False
            # It is loaded with ctypes, so it suits every version of Python.
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
