"""GCC 12 drops the stores that set up AMX's tiles. No AMX is needed to see that in the machine code."""

import platform
import re
import shutil
import subprocess

import pytest

from scripts.project import ROOT
from tests.support import llama_source, needs

PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(amx C CXX)
include("{root}/scripts/ggml.cmake")
add_subdirectory("{ggml}" ggml)
llamayard_ggml_options()
"""
FEATURES = ("AVX512", "AVX512_VNNI", "AVX512_BF16", "AMX_TILE", "AMX_INT8")

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, ("g++", "cmake", "objdump"))),
    reason="needs x86-64, GCC, cmake and objdump",
)


def test_the_row_sizes_are_stored_before_the_tile_config_is_loaded(tmp_path):
    needs.COMPILER.claim()
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(root=ROOT, ggml=llama_source.ggml()))
    flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in FEATURES)]
    flags += ["-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_CXX_FLAGS=-w"]
    subprocess.run(["cmake", "-G", "Unix Makefiles", "-S", tmp_path, "-B", tmp_path, *flags], check=True)
    subprocess.run(["make", "-C", tmp_path / "ggml/src", "ggml-cpu/amx/mmq.o"], check=True)
    code = subprocess.check_output(["objdump", "-d", *tmp_path.rglob("mmq.cpp.o")], text=True).splitlines()
    loads = [number for number, line in enumerate(code) if "ldtilecfg" in line]
    assert loads
    for number in loads:
        offset, base = re.search(r"ldtilecfg (-?0x\w+)?(\(%\w+\))", code[number]).groups("0")
        stores = "\n".join(code[number - 40 : number])
        # The config has the bytes of each row from byte 16 on, and the number of rows from byte 48 on.
        for field in (16, 48):
            assert f",{int(offset, 16) + field:#x}{base}" in stores
