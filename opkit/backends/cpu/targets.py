"""The systems that kernels are built for, and how the ziglang package compiles and links for each.

A kernel is linked against the system's own C library and nothing else. `zig cc` would first build a
runtime of its own, which takes minutes on Windows, so opkit calls zig's Clang and linkers directly.
"""

import ctypes
import platform
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_TRIPLES = {"linux": "linux-gnu", "darwin": "apple-macos13", "win32": "windows-gnu"}
_DLLS = ("ucrtbase.dll", "kernel32.dll", "ntdll.dll")  # every Windows since 10 has them


class Target(NamedTuple):
    system: str  # as in sys.platform
    processor: str  # as LLVM names it: "x86_64" or "aarch64"

    @property
    def options(self) -> tuple[str, ...]:
        """Those that Clang needs to make code for it that calls no helper library."""
        arm = ("-mno-outline-atomics",) * (self.processor == "aarch64")
        triple = f"{self.processor}-{_TRIPLES.get(self.system, self.system)}"
        return f"--target={triple}", "-fPIC", "-fno-stack-protector", *arm

    def header_options(self, zig: str, installed: bool = True) -> list[str]:
        """zig ships every system's C headers, which most laptops do not have.

        With `installed`, Linux's own come after them, for the libraries that are installed there.
        """
        library = Path(zig).parent / "lib"
        family = self.processor.removesuffix("_64")
        glibc = f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"
        names = {"darwin": ("any-darwin-any",), "win32": ("any-windows-any",)}
        folders = [library / "libc/include" / name for name in names.get(self.system, glibc)]
        if installed and self == HOST and self.system == "linux":
            own = "/usr/local/include", f"/usr/include/{self.processor}-linux-gnu", "/usr/include"
            folders += map(Path, own)
        version = {"linux": ["-D__GLIBC_MINOR__=28"], "win32": ["-D_UCRT"]}.get(self.system, [])
        paths = (f"-isystem{folder}" for folder in (library / "include", *folders))
        return ["-nostdinc", *paths, *version]

    def link_step(
        self, objects: Mapping[str, bytes], output: str
    ) -> tuple[list[str], dict[str, bytes]]:
        """zig's arguments for making a shared library of the objects, and the files it reads."""
        files = dict(objects)
        if self.system == "win32":
            files["imports.lib"] = _import_library(objects.values())
            options = "-lldmingw", "-dll", "-entry:opkit_start", "-nodefaultlib", "-timestamp:0"
            return ["lld-link", *options, "-wholearchive", f"-out:{output}", *files], files
        if self.system == "darwin":  # -lc is libSystem, of which zig has the list of symbols
            options = "-dynamic", "-lc", "-fno-compiler-rt", "-fno-ubsan-rt", "-OReleaseFast"
            target = "-target", f"{self.processor}-macos.13.0"
            return ["build-lib", *options, *target, f"-femit-bin={output}", *files], files
        # On Linux, what a library leaves undefined is found in the process when it is loaded.
        return ["ld.lld", "-shared", "-o", output, *files], files


def _host() -> Target:
    # Windows on Arm runs x86 programs too, and there platform.machine() names the hardware.
    if sys.platform == "win32":
        return Target("win32", "aarch64" if "ARM64" in sys.version else "x86_64")
    return Target(sys.platform, platform.machine().replace("arm64", "aarch64"))


HOST = _host()


def _import_library(objects: Iterable[bytes]) -> bytes:
    """Windows links against records that say which DLL has a function. These are the objects'."""
    symbols = [symbol for data in objects for symbol in _coff_symbols(data)]
    wanted = {name.removeprefix("__imp_") for name, is_defined, _ in symbols if not is_defined}
    wanted -= {name for name, is_defined, _ in symbols if is_defined}
    archive, machine, by_name = b"!<arch>\n", symbols[0][2], 4
    for name in sorted(wanted):
        # The linker reports one that no DLL has.
        if dll := next((each for each in _DLLS if hasattr(ctypes.CDLL(each), name)), None):
            names = f"{name}\0{dll}\0".encode()
            record = (
                struct.pack("<4H2I2H", 0, 0xFFFF, 0, machine, 0, len(names), 0, by_name) + names
            )
            heading = f"{'import/':16}{0:<12}{0:<6}{0:<6}{0:<8}{len(record):<10}`\n"
            archive += heading.encode() + record + b"\n" * (len(record) % 2)
    return archive


def _coff_symbols(data: bytes) -> Iterator[tuple[str, bool, int]]:
    """The name of each external symbol, whether the object defines it, and its processor's code."""
    machine, place, count = struct.unpack_from("<H6xII", data)
    strings = place + 18 * count
    while place < strings:
        name, section, storage_class, extra_records = struct.unpack_from("<8s4xh2xBB", data, place)
        place += 18 * (1 + extra_records)
        if storage_class == 2:
            if not name[0]:  # a long name is in the table of strings
                start = strings + int.from_bytes(name[4:], "little")
                name = data[start : data.index(0, start)]
            yield name.rstrip(b"\0").decode(), section != 0, machine
