"""The data directory, behind an interface that tests replace with a disk that loses power."""

import asyncio
import fcntl
import os
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar, TypeVarTuple

from meganode.errors import MeganodeError
from meganode.store.journal._appender import Appender

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

UNFINISHED = ".tmp"
FREED_AT_ONCE_BYTES = 2 << 20


class Output(Protocol):
    """A file being written. Its methods block, and it is complete only once it is closed."""

    def write(self, data: bytes) -> None: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class BlockingFiles(Protocol):
    """A flat set of named files. All its methods but `describe` block."""

    def describe(self, name: str) -> str: ...
    def names(self) -> list[str]: ...
    def read(self, name: str) -> BinaryIO: ...
    def open(self, name: str) -> Output: ...
    def remove(self, name: str) -> None: ...
    def sync_names(self) -> None: ...


class Files(BlockingFiles, Protocol):
    """Enough to keep snapshots."""

    async def off_loop(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Runs blocking work on another thread."""


class File(Output, Protocol):
    def append(self, *parts: bytes, sync: bool) -> Awaitable[None]: ...
    def truncate(self, size: int) -> None: ...
    def evict(self) -> None:
        """Lets the system drop what is already on the disk from its cache."""


class Disk(Files, Protocol):
    """Enough to keep a journal too."""

    def open(self, name: str) -> File: ...
    def rename(self, name: str, new_name: str) -> None: ...


def publish(disk: Disk, name: str, content: bytes) -> File:
    """Returns the file, still open. After a crash it is either whole or as it was."""
    unfinished = name + UNFINISHED
    file = disk.open(unfinished)
    try:
        file.truncate(0)
        file.write(content)
        file.sync()
        disk.rename(unfinished, name)
        disk.sync_names()
    except OSError:
        file.close()
        raise
    return file


async def finish_in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Even when cancelled, it waits for the work to end, since the caller may then close its files."""
    running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        raise


class Directory:
    """A real directory. Unless it is shared, it is locked against a second store until it is closed."""

    def __init__(self, path: Path, *, is_shared: bool = False, frees_gradually: bool = False) -> None:
        """With `frees_gradually`, nobody may still be reading a file that is removed."""
        self._path, self._frees_gradually = path, frees_gradually
        # A shared directory holds no journal, so a file that is opened again is one whose writing is retried.
        self._open_flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if is_shared else 0)
        self._appends: _AppendThread | None = None
        try:
            _create_durably(path)
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise MeganodeError(f"cannot use the directory {path}: {error.strerror}") from error
        try:
            if not is_shared:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise MeganodeError(f"the data directory {path} is in use by another store") from None

    def close(self) -> None:
        if self._appends:
            self._appends.stop()
        os.close(self._descriptor)

    def describe(self, name: str) -> str:
        return str(self._path / name)

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self._path.iterdir())

    def read(self, name: str) -> BinaryIO:
        file = (self._path / name).open("rb")
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        return file

    def open(self, name: str) -> File:
        return _RealFile(os.open(self._path / name, self._open_flags, 0o600), self)

    def rename(self, name: str, new_name: str) -> None:
        (self._path / name).replace(self._path / new_name)

    def remove(self, name: str) -> None:
        path = self._path / name
        if not self._frees_gradually or path.is_symlink() or not os.access(path, os.W_OK):
            path.unlink()
            return
        with path.open("r+b") as file:
            path.unlink()
            _shrink(file.fileno())

    def sync_names(self) -> None:
        os.fsync(self._descriptor)

    off_loop = staticmethod(finish_in_thread)

    def append_thread(self) -> "_AppendThread":
        self._appends = self._appends or _AppendThread()
        return self._appends


def _shrink(descriptor: int) -> None:
    """Frees a removed file's blocks in steps. All at once, 256 MiB can hold up every sync for 100 ms."""
    status = os.fstat(descriptor)
    if status.st_nlink:
        return  # A hard link, such as a backup's, still needs them.
    for size in reversed(range(FREED_AT_ONCE_BYTES, status.st_size, FREED_AT_ONCE_BYTES)):
        started = time.monotonic()
        os.ftruncate(descriptor, size)
        time.sleep(time.monotonic() - started)


def _create_durably(path: Path) -> None:
    if path.exists():
        return
    _create_durably(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    parent = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(parent)
    finally:
        os.close(parent)


class _RealFile:
    def __init__(self, descriptor: int, directory: Directory) -> None:
        self._descriptor = descriptor
        self._directory = directory

    def append(self, *parts: bytes, sync: bool) -> Awaitable[None]:
        return self._directory.append_thread().start(self._descriptor, parts, sync)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]

    def sync(self) -> None:
        os.fdatasync(self._descriptor)

    def evict(self) -> None:
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def close(self) -> None:
        os.close(self._descriptor)


class _AppendThread:
    """Does one append at a time."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._appender = Appender()
        self._finished: asyncio.Future[None] = self._loop.create_future()
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        self._thread_ends = requests, replies
        self._thread = threading.Thread(target=self._appender.serve, args=self._thread_ends, daemon=True)
        self._thread.start()
        self._loop.add_reader(self._replies, self._on_reply)

    def start(self, descriptor: int, parts: tuple[bytes, ...], sync: bool) -> asyncio.Future[None]:
        self._finished = self._loop.create_future()
        self._appender.start(self._requests, descriptor, parts, sync)
        return self._finished

    def stop(self) -> None:
        self._loop.remove_reader(self._replies)
        os.close(self._requests)
        self._thread.join()
        for descriptor in (self._replies, *self._thread_ends):
            os.close(descriptor)

    def _on_reply(self) -> None:
        error = self._appender.finish(self._replies)
        if self._finished.done():
            return
        if error:
            self._finished.set_exception(OSError(error, os.strerror(error)))
        else:
            self._finished.set_result(None)
