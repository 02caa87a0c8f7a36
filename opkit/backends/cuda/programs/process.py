"""The running program, and the pipes through which client.cpp talks to us."""

import codecs
import contextlib
import enum
import io
import os
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, TextIO

from opkit.backends.cuda.simulator import host

if sys.platform == "win32":
    import msvcrt

_THREE_WORDS = struct.Struct("<3Q")


class _Command(enum.IntEnum):  # as in client.cpp
    RETURN, READ, WRITE, PRINT, ALLOCATE, RELEASE, MEASURE, WATCH = range(8)


class Call(NamedTuple):
    """A call of the runtime API, made at `site`, which is "file:line"."""

    name: str
    site: str
    arguments: tuple[int, ...]


class Ended(Exception):
    """The program has closed its end of the pipes."""


class Crashed(Exception):
    """A command made the program crash. The argument is the call that says so."""


class Process:
    """It shares our standard streams. With `relay`, its output goes through sys.stdout instead."""

    def __init__(self, path: str, words: Sequence[str], relay: bool = False) -> None:
        (calls, their_calls), (their_commands, commands) = os.pipe(), os.pipe()
        self._calls, self._commands = io.FileIO(calls, "r"), os.fdopen(commands, "wb")
        numbers, options = _inherited([their_commands, their_calls])
        if relay:
            options |= {"stdin": subprocess.DEVNULL}
            options |= dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        env = {**os.environ, "OPKIT_COMMANDS": str(numbers[0]), "OPKIT_CALLS": str(numbers[1])}
        try:
            self._child = subprocess.Popen(words, executable=path, env=env, **options)
        finally:
            os.close(their_commands)
            os.close(their_calls)
        streams = (self._child.stdout, sys.stdout), (self._child.stderr, sys.stderr)
        self._relays = [threading.Thread(target=_relay, args=pair) for pair in streams if relay]
        for thread in self._relays:
            thread.start()

    def next_call(self) -> Call:
        name, site, data = self._message()
        return Call(name, site, _words(data))

    def answer(self, result: int) -> None:
        """Let the program go on."""
        self._send(_Command.RETURN, 0, result)

    def read(self, address: int, size: int) -> bytearray:
        """Some of the program's memory."""
        self._send(_Command.READ, address, size)
        data = bytearray()
        while len(data) < size:
            data += self._reply()
        return data

    def write(self, address: int, data: bytes | bytearray | memoryview) -> None:
        self._send(_Command.WRITE, address, len(data), data)

    def load(self, address: int, layout: str) -> tuple[int, ...]:
        """Numbers that are laid out as the `struct` module says."""
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def store(self, address: int, layout: str, *numbers: float) -> None:
        self.write(address, struct.pack(layout, *numbers))

    def print(self, text: bytes) -> None:
        """Put it in the program's own standard output."""
        self._send(_Command.PRINT, 0, len(text), text)

    def allocate(self, size: int) -> int:
        """Zeros in the program's memory, with unused room around them. 0 if there is no room."""
        self._send(_Command.ALLOCATE, 0, size)
        return _words(self._reply())[0]

    def release(self, address: int, size: int) -> tuple[int, ...]:
        """Free what `allocate` gave. Returns the freed blocks that are not yet used again."""
        self._send(_Command.RELEASE, address, size)
        return _words(self._reply())[::2]

    def measure(self, address: int) -> int:
        """The size of the block from `malloc` or `new` that starts there. 0 if none is known."""
        self._send(_Command.MEASURE, address, 0)
        return _words(self._reply())[0]

    def watch(self, ranges: Sequence[tuple[int, int, bool]]) -> None:
        """Have the program call "unwaited" before it writes to one of these, in place of the last.

        Each is a start, a size, and whether a read is of interest too.
        """
        data = b"".join(_THREE_WORDS.pack(*each) for each in ranges)
        self._send(_Command.WATCH, 0, len(data), data)

    def wait(self) -> int:
        """The exit status, or the negative of the signal that ended it."""
        return self._child.wait()

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        for thread in self._relays:
            thread.join()
        self._calls.close()
        with contextlib.suppress(OSError):
            self._commands.close()

    def _send(
        self, command: _Command, address: int, size: int, data: bytes | bytearray | memoryview = b""
    ) -> None:
        try:
            self._commands.write(_THREE_WORDS.pack(command, address, size))
            self._commands.write(data)
            self._commands.flush()
        except OSError:
            self._reply()  # it may have said why it went
            raise Ended from None

    def _reply(self) -> bytes:
        name, site, data = self._message()
        if name:
            raise Crashed(Call(name, site, _words(data)))
        return data

    def _message(self) -> tuple[str, str, bytes]:
        name, site, size = _THREE_WORDS.unpack(self._receive(_THREE_WORDS.size))
        data = self._receive(name + site + size)
        return data[:name].decode(), data[name : name + site].decode(), data[name + site :]

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                if not host.wait_for(self._calls, 0.1):  # Ctrl-C is noticed in between
                    continue
                part = self._calls.read(size - len(data))
            except OSError:  # as a closed pipe is on Windows
                raise Ended from None
            if not part:
                raise Ended
            data += part
        return data


def _words(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 8}Q", data)


def _inherited(descriptors: list[int]) -> tuple[list[int], dict[str, Any]]:
    """The numbers by which a child knows these open files, and Popen's options to pass them."""
    if sys.platform == "win32":
        handles = [msvcrt.get_osfhandle(each) for each in descriptors]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        return handles, {"close_fds": False}
    return descriptors, {"pass_fds": descriptors}


def _relay(pipe: io.BufferedReader, stream: TextIO) -> None:
    with pipe:
        for text in codecs.iterdecode(iter(pipe.read1, b""), "utf-8", "replace"):
            stream.write(text.replace(os.linesep, "\n"))
