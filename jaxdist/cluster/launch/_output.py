"""Passes the workers' output on in whole lines, each tagged with its rank."""

import collections
import errno
import os
import re
import selectors
import threading
import time
from collections.abc import Iterator
from typing import IO, Any

_MAX_LINE = 1 << 22
_PIPE_BYTES = 1 << 20  # The most that a pipe holds, unless root has raised Linux's limit.
_writing = threading.Lock()


class Relay:
    """Copies one of a worker's pipes to one of this process's own streams, on a thread."""

    def __init__(self, rank: int, source: IO[bytes] | Any, descriptor: int) -> None:
        self.error: OSError | None = None  # Why some lines could not be written.
        self._tag = b"[rank %d] " % rank
        self._source, self._descriptor = source, descriptor
        self._recent: collections.deque[tuple[float, bytes]] = collections.deque(maxlen=200)
        self._finishing = threading.Event()
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Ends the copying after what is in the pipe now: a daemon may hold it open for ever."""
        self._finishing.set()

    def wait(self, seconds: float) -> bool:
        """Returns whether the copying has ended within `seconds`."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def recent(self, seconds: float) -> str:
        """Returns the last lines, as far as they came in the last `seconds`."""
        since = time.monotonic() - seconds
        lines = [line + b"\n" for at, line in self._recent.copy() if at >= since]
        return b"".join(lines).decode(errors="replace")

    def _chunks(self) -> Iterator[bytes]:
        with self._source, selectors.DefaultSelector() as selector:
            selector.register(self._source, selectors.EVENT_READ)
            last = False
            while not last:
                last = self._finishing.is_set()
                if selector.select(0 if last else 0.2):
                    if not (chunk := os.read(self._source.fileno(), _PIPE_BYTES)):
                        return
                    yield chunk

    def _copy(self) -> None:
        rest = b""
        for chunk in self._chunks():
            text = rest + chunk
            # A final "\r" may be half of "\r\n", so it stays behind with the unfinished line.
            cut = max(text.rfind(b"\n"), text.rstrip(b"\r").rfind(b"\r")) + 1
            if len(text) - cut > _MAX_LINE:
                text, cut = text + b"\n", len(text) + 1
            self._write(text[:cut])
            rest = text[cut:]
        if rest.strip():
            self._write(rest + b"\n")

    def _write(self, text: bytes) -> None:
        terminal = os.isatty(self._descriptor)
        tagged = []
        for line, end in re.findall(rb"([^\r\n]*)(\r*\n|\r)", text):
            if end == b"\r" and not line:
                continue
            self._recent.append((time.monotonic(), line))
            # A progress bar redraws itself on a terminal, and leaves a line each time in a file.
            ending = b"\x1b[K" + (end if end == b"\r" else b"\n") if terminal else b"\n"
            tagged.append(self._tag + line + ending)
        self.error = write(b"".join(tagged), self._descriptor) or self.error


def write(text: bytes, descriptor: int) -> OSError | None:
    """Writes in one piece, and returns an error instead of stopping the job for it.

    A reader that has gone, such as `head` or a closed terminal, is no error.
    """
    with _writing:
        while text:
            try:
                text = text[os.write(descriptor, text) :]
            except BlockingIOError:  # Another program has made the shared pipe non-blocking.
                time.sleep(0.01)
            except OSError as error:
                return None if error.errno in (errno.EPIPE, errno.EIO, errno.EBADF) else error
    return None
