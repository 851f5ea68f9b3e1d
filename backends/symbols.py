"""Names addresses of this process from its ELF files, with no debugger.

The loader knows only exported functions, and most of ggml's kernels are static.
"""

import ctypes
import functools
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

_SECTION = struct.Struct("<4xI16xQQI20x")
_SYMBOL = struct.Struct("<IB3xQQ")
_SYMBOL_TABLES = (2, 11)
_FUNCTION, _FIXED_ADDRESS_FILE = 2, 2
# A file's first bytes hold its layout and its build id.
_IDENTITY_BYTES = 1024

_libc = ctypes.CDLL(None)


class _DlInfo(ctypes.Structure):
    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_size_t), ("symbol", ctypes.c_size_t * 2))


@dataclass(frozen=True)
class Library:
    name: str
    base: int
    # Each symbol's addresses. A stripped file lists only those that it exports.
    functions: list[tuple[str, range]]

    def function_at(self, address: int) -> str:
        return next((_readable(name) for name, addresses in self.functions if address in addresses), "")


def library_at(address: int) -> Library:
    """One with no name, if no file is loaded there."""
    info = _DlInfo()
    if not _libc.dladdr(ctypes.c_void_p(address), ctypes.byref(info)):
        return Library("", 0, [])
    return _library(os.fsdecode(info.path), info.base)


def path_at(address: int) -> str:
    """The file that is loaded there, as the loader names it. Raises OSError if there is none."""
    info = _DlInfo()
    if not _libc.dladdr(ctypes.c_void_p(address), ctypes.byref(info)):
        raise OSError(f"no library is loaded at {address:#x}")
    return os.fsdecode(info.path)


@functools.cache
def _library(path: str, base: int) -> Library:
    functions = []
    with (
        suppress(OSError, ValueError, IndexError, struct.error),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf,
    ):
        # An upgrade may have replaced the file since it was loaded.
        if elf[:6] == b"\x7fELF\x02\x01" and elf[:_IDENTITY_BYTES] == ctypes.string_at(base, _IDENTITY_BYTES):
            functions = list(_functions(elf, 0 if elf[16] == _FIXED_ADDRESS_FILE else base))
    return Library(os.path.basename(path), base, functions)


def _functions(elf: mmap.mmap, shift: int) -> Iterator[tuple[str, range]]:
    start, count = struct.unpack_from("<40xQ12xH", elf)
    sections = list(_SECTION.iter_unpack(elf[start : start + count * _SECTION.size]))
    for kind, offset, size, link in sections:
        if kind in _SYMBOL_TABLES:
            names = sections[link][1]
            for name, info, address, length in _SYMBOL.iter_unpack(elf[offset : offset + size]):
                if info & 15 == _FUNCTION and length:
                    text = elf[names + name : elf.find(b"\0", names + name)].decode(errors="replace")
                    yield text, range(shift + address, shift + address + length)


def _readable(symbol: str) -> str:
    """As the source has it: without parameters, or the compiler's suffixes such as `._omp_fn.0`."""
    name = symbol.partition(".")[0]
    if name.startswith("_Z"):
        with suppress(OSError):
            demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
            demangle.restype = ctypes.c_char_p
            name = (demangle(name.encode(), None, None, None) or b"").decode(errors="replace") or name
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    # A bracket among template arguments is a cast.
    brackets = (at for at, letter in enumerate(name) if letter == "(")
    return name[: next((at for at in brackets if name.count("<", 0, at) == name.count(">", 0, at)), None)]
