"""Writing, flushing and verifying single files, and keeping names inside their folder."""

import contextlib
import errno
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import TypedDict, TypeVar

from abreast.checkpoint.storage.remote import AnyPath, RemotePath, Write
from abreast.checkpoint.storage.write_errors import Damaged

P = TypeVar("P", bound=AnyPath)

_CHUNK = 1 << 23
_SMALL = 1 << 16
_NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


class FileEntry(TypedDict):
    """The size and checksum of one file, as a manifest lists them."""

    bytes: int
    crc32: int


def write(
    path: AnyPath, chunks: Iterable[bytes | memoryview], *, size: int = 0, one_thread: bool = False
) -> FileEntry:
    """Write a new file and flush it. Unless `one_thread`, a second thread computes the checksum meanwhile.

    A bucket must know the `size` of a large file, to choose that of its parts.
    """
    written = checksum = 0
    with creating(path, size) as append, ThreadPoolExecutor(1) as summer:
        for chunk in chunks:
            here = one_thread or len(chunk) <= _SMALL
            future = None if here else summer.submit(zlib.crc32, chunk, checksum)
            append(chunk)
            checksum = zlib.crc32(chunk, checksum) if future is None else future.result()
            written += memoryview(chunk).nbytes
    return {"bytes": written, "crc32": checksum}


@contextlib.contextmanager
def creating(path: AnyPath, size: int) -> Iterator[Write]:
    """Write a new file, and flush it at the end of the block."""
    if isinstance(path, RemotePath):
        with path.store.creating(path.key, size) as append:
            yield append
        return
    with open(path, "xb") as file:
        yield file.write
        file.flush()
        os.fsync(file.fileno())


def copy(source: AnyPath, target: AnyPath) -> None:
    if isinstance(target, Path):
        make_folder(target.parent)
    with creating(target, size_of(source)) as append:
        for chunk in _chunks_of(source):
            append(chunk)


def sync(path: Path) -> None:
    """Flush a file or a folder to disk. Some file systems refuse that for folders, and have no other way."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC or not path.is_dir():
            raise


def files_under(folder: Path) -> dict[str, Path]:
    """Find the ordinary files in a folder and its subfolders, by relative name. Links are left out."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.is_symlink()]
    return {path.relative_to(folder).as_posix(): path for path in paths}


def sync_all(folder: Path) -> None:
    """Flush the files that other code has written into a folder."""
    for path in files_under(folder).values():
        sync(path)


def sync_and_sum(folder: Path, names: Iterable[str]) -> dict[str, FileEntry]:
    """Flush all files in a folder, and meanwhile compute the entries of the named ones."""
    with ThreadPoolExecutor(2) as summers:
        futures = {name: summers.submit(entry_of, folder / name) for name in names}
        sync_all(folder)
        return {name: future.result() for name, future in futures.items()}


def entry_of(path: AnyPath) -> FileEntry:
    """Read a file to find its size and checksum."""
    size = checksum = 0
    for chunk in _chunks_of(path):
        size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return {"bytes": size, "crc32": checksum}


def _chunks_of(path: AnyPath) -> Iterator[bytes]:
    size, step = size_of(path), _CHUNK if isinstance(path, Path) else path.store.max_read
    with path.open("rb") as file:
        for start in range(0, size, step):
            yield file.read(min(step, size - start))


def size_of(path: AnyPath) -> int:
    """Give the size of an ordinary file, or of one that `path` links to. A pipe or a device is refused."""
    if isinstance(path, RemotePath):
        size = path.store.size(path.key)
    else:
        size = status.st_size if stat.S_ISREG((status := path.stat()).st_mode) else None
    if size is None:
        raise OSError(errno.EINVAL, "it is no ordinary file", str(path))
    return size


def versions_under(folder: AnyPath) -> dict[str, str]:
    """Find the files below a folder, also those that links lead to, each with a text that changes with it."""
    if isinstance(folder, RemotePath):
        return folder.versions()
    found = {name_within(folder, path): path.stat() for path in folder.rglob("*") if path.is_file()}
    return {name: f"{status.st_size} {status.st_mtime_ns}" for name, status in found.items()}


def is_there(path: AnyPath) -> bool:
    """Say whether a name is taken, if only by a dead link."""
    return path.is_symlink() or path.exists()


def name_within(folder: AnyPath | PurePosixPath, path: AnyPath | PurePosixPath) -> str:
    """Return the way from a folder to a path of the same kind."""
    start, end = (own.key if isinstance(own, RemotePath) else own for own in (folder, path))
    return os.path.relpath(end, start)


def verify(folder: AnyPath, name: str, entry: FileEntry) -> None:
    """Raise `Damaged` unless the file is as its entry says."""
    path = inside(folder, name)
    try:
        if (size := size_of(path)) != entry["bytes"]:
            raise Damaged(f"{path} has {size} bytes, not {entry['bytes']}")
        if entry_of(path) != entry:
            raise Damaged(f"{path} has been altered: its checksum is wrong")
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from error


def is_relative_name(name: object) -> bool:
    """Say whether this is text that names something below a folder, with no `..` in it."""
    if not isinstance(name, str) or "\0" in name:
        return False
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def inside(folder: P, name: str) -> P:
    """Join a folder and a stored name, or raise if that leads elsewhere. Only its last step may be a link."""
    if not is_relative_name(name):
        raise Damaged(f"{folder} names {name!r}, but may name only files inside its own folder")
    for parent in PurePosixPath(name).parents[:-1]:
        if (folder / str(parent)).is_symlink():
            raise linked_folder(folder / str(parent))
    return folder / name  # type: ignore[return-value]


def linked_folder(path: AnyPath) -> Damaged:
    """Make the error for a link that stands where a folder of ours belongs."""
    return Damaged(f"{path} is a link, which may lead anywhere; put the folder itself in its place")


def is_folder(path: AnyPath) -> bool:
    """Say whether this is a folder itself, and not a link to one."""
    return path.is_dir() and not path.is_symlink()


def make_folder(path: Path) -> None:
    """Make a folder and its parents. It tries twice, since a commit may replace a new, empty parent."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileNotFoundError:
        path.mkdir(parents=True, exist_ok=True)
