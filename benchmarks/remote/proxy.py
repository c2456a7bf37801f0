"""An HTTP proxy on loopback that adds delay and seeded faults, and counts requests and bytes.

It runs in a process of its own, so that it shares no GIL with what is measured. Behind it stands either a port on
loopback or a folder, which it serves as a plain web server does: with ranges, and without listings.
"""

from __future__ import annotations

import asyncio
import json
import random
import re
import socket
import struct
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

FAULTS = ("error", "reset", "stall", "cut")


class Proxy:
    """A context manager."""

    def __init__(self, behind: int | Path) -> None:
        self._behind = behind

    def __enter__(self) -> Proxy:
        command = [sys.executable, "-I", __file__, json.dumps(self._behind, default=str)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.url = f"http://127.0.0.1:{self._ask({})['port']}"
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def set(self, delay: float = 0.0, faults: float = 0.0, kinds: tuple[str, ...] = FAULTS, seed: int = 0) -> None:
        """Delays each request by `delay` seconds, spoils a share `faults` of them, and zeroes the counts.

        A stalled request gets no answer, or half of one, for as long as the client waits.
        """
        self._ask({"delay": delay, "faults": faults, "kinds": kinds, "seed": seed})

    def counts(self) -> Counter[str]:
        """`requests`, the `bytes` of the answers' bodies, `connections`, and each kind of fault."""
        return Counter(self._ask({})["counts"])

    def _ask(self, settings: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(settings), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class _Server:
    def __init__(self, behind: int | str) -> None:
        self._behind = behind
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._set(0.0, 0.0, FAULTS, 0)

    def _set(self, delay: float, faults: float, kinds: tuple[str, ...], seed: int) -> None:
        self._delay, self._faults, self._kinds, self._random = delay, faults, kinds, random.Random(seed)
        self._counts: Counter[str] = Counter()

    async def run(self) -> None:
        """Takes orders on stdin, and ends with it, so it does not outlive its parent."""
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        while line := await asyncio.to_thread(sys.stdin.readline):
            if settings := json.loads(line):
                self._set(**settings)
            print(json.dumps({"port": server.sockets[0].getsockname()[1], "counts": self._counts}), flush=True)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._counts["connections"] += 1
        with suppress(OSError, EOFError, asyncio.CancelledError):
            while await self._answer(await reader.readuntil(b"\r\n\r\n"), reader, writer):
                await writer.drain()
        writer.close()

    async def _answer(self, request: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Whether the connection lives on."""
        counts = self._counts
        counts["requests"] += 1
        fault = self._random.choice(self._kinds) if self._random.random() < self._faults else None
        heads = fault is not None and self._random.random() < 0.5
        if fault:
            counts[fault] += 1
        if self._delay:
            await asyncio.sleep(self._delay)
        if fault == "error":
            writer.write(_head("503 Slow Down" if heads else "500 Internal Server Error", 0))
            return True
        if fault == "reset":
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return False
        if fault != "stall" or heads:
            head, body = await self._forward(request) if isinstance(self._behind, int) else self._read_file(request)
            message = head + body
            if fault:
                message = message[: len(head) + len(body) // 2 if body else len(head) // 2]
            counts["bytes"] += max(0, len(message) - len(head))
            writer.write(message)
        if fault == "stall":
            await reader.read()
        return not fault

    async def _forward(self, request: bytes) -> tuple[bytes, bytes]:
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        link = self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._behind, limit=2**22)
        reader, writer = link
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        if request.startswith(b"HEAD "):
            body = b""
        elif length := re.search(rb"(?i)\ncontent-length: *(\d+)", head):
            body = await reader.readexactly(int(length[1]))
        else:
            body, size = b"", -1
            while size:  # chunks, passed on as they are
                line = await reader.readline()
                size = int(line, 16)
                body += line + await reader.readexactly(size + 2)
        self._idle.append(link)
        return head, body

    def _read_file(self, request: bytes) -> tuple[bytes, bytes]:
        name = unquote(request.split(b" ")[1].partition(b"?")[0].decode())
        path = Path(f"{self._behind}/{name}")
        if ".." in name.split("/") or not path.is_file():
            return _head("404 Not Found", 0), b""
        status = path.stat()
        size, tag = status.st_size, f'ETag: "{status.st_ino}-{status.st_mtime_ns}"'
        asked = re.search(rb"(?i)\nrange: *bytes=(\d+)-(\d+)", request)
        if not asked:
            return _head("200 OK", size, tag), path.read_bytes()
        first, last = int(asked[1]), min(int(asked[2]), size - 1)
        if first >= size:
            return _head("416 Range Not Satisfiable", 0, f"Content-Range: bytes */{size}"), b""
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last - first + 1)
        return _head("206 Partial Content", len(body), tag, f"Content-Range: bytes {first}-{last}/{size}"), body


def _head(status: str, length: int, *fields: str) -> bytes:
    return "\r\n".join([f"HTTP/1.1 {status}", f"Content-Length: {length}", *fields, "", ""]).encode()


if __name__ == "__main__":
    asyncio.run(_Server(json.loads(sys.argv[1])).run())
