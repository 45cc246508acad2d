"""Object stores, and whatever else fsspec reaches by a URL.

Credentials, endpoints and retries are those of fsspec's library for the protocol. Commits rely on what S3 and
GCS promise: an object appears whole or not at all, and is in every listing from then on.
"""

import contextlib
import errno
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from abreast._util.paths import UrlError, as_url
from abreast.checkpoint.storage.remote import AnyPath, RemotePath, Store, StoreError, Write

Location = str | os.PathLike[str] | RemotePath
"""A folder or a URL, as a user gives it."""

_PART_BYTES = 1 << 25
_MAX_PARTS = 9000  # S3 takes 10,000
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # these protocols have buckets
_SECRET = re.compile(r"://[^/]*:.*@|\?")
_VERSION_FIELDS = ("size", "ETag", "generation", "mtime", "created")


def find_folder(given: Location) -> AnyPath:
    """Return the local or remote path that a user means."""
    if isinstance(given, RemotePath):
        return given
    if (url := as_url(given)) is None:
        return Path(given).expanduser()
    protocol = url.partition("://")[0]
    if _SECRET.search(url):
        raise UrlError(
            f"the {protocol} URL has a password or a query, which would end up in logs and files; give the "
            "credentials as that library asks, such as in the environment or in fsspec's configuration"
        )
    if "::" in url:
        raise UrlError(f"{url} chains protocols, whose caches may show old files; give the last one alone")
    import fsspec

    try:
        system, key = fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        cure = f'install "abreast[{_EXTRAS[protocol]}]"' if protocol in _EXTRAS else "check its protocol"
        raise UrlError(f"fsspec cannot reach {url} ({error}); {cure}") from error
    if "local" in system.protocol:
        return Path(key)
    start = url.rstrip("/").removesuffix(key.strip("/"))
    return RemotePath(Bucket(system, start), PurePosixPath(key))


@dataclass(frozen=True)
class Bucket(Store):
    """An fsspec file system. `start` is the part of its URLs before the key."""

    system: Any = field(compare=False)
    start: str
    max_read = _PART_BYTES

    def describe(self, key: PurePosixPath) -> str:
        return self.start + str(key).lstrip("/")

    def size(self, key: PurePosixPath) -> int | None:
        with self._asking("read", key):
            info = self.system.info(str(key))
        return None if info["type"] == "directory" else int(info["size"])

    def names_in(self, key: PurePosixPath) -> list[str]:
        with contextlib.suppress(FileNotFoundError), self._asking("list", key):
            paths = {PurePosixPath(path) for path in self.system.ls(str(key), detail=False)}
            return sorted(path.name for path in paths - {key})
        return []

    def versions_under(self, key: PurePosixPath) -> dict[str, str]:
        with contextlib.suppress(FileNotFoundError), self._asking("list", key):
            return {
                posixpath.relpath(path, key): repr(list(map(info.get, _VERSION_FIELDS)))
                for path, info in self.system.find(str(key), detail=True).items()
                if PurePosixPath(path) != key and not path.endswith("/")
            }
        return {}

    def read(self, key: PurePosixPath, start: int, stop: int) -> bytes:
        with self._asking("read", key):
            return self.system.cat_file(str(key), start=start, end=stop)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def creating(self, key: PurePosixPath, size: int) -> Iterator[Write]:
        def write(chunk: Any) -> None:
            with self._asking("write", key):
                file.write(chunk)

        with self._asking("write", key):
            if not self._has_buckets:
                self.system.makedirs(str(key.parent), exist_ok=True)
            file = self.system.open(
                str(key), "wb", block_size=_PART_BYTES * (1 + size // _PART_BYTES // _MAX_PARTS)
            )
        try:
            yield write
        except BaseException:
            if self._has_buckets:
                file.closed = True  # closing it, as its finalizer would, publishes what it has so far
                with self._asking("write", key):
                    file.discard()
            raise
        with self._asking("write", key):
            file.close()

    def copy(self, source: PurePosixPath, target: PurePosixPath) -> None:
        with self._asking("copy", source):
            if not self._has_buckets:
                self.system.makedirs(str(target.parent), exist_ok=True)
            self.system.cp_file(str(source), str(target))

    def delete(self, key: PurePosixPath) -> None:
        """Delete one file, if it is there. fsspec's `rm` would take a key with `*` or `[` for a pattern."""
        with contextlib.suppress(FileNotFoundError), self._asking("delete", key):
            self.system.rm_file(str(key))

    def delete_folders(self, key: PurePosixPath) -> None:
        """Delete a folder that has only folders left. Some servers, such as SeaweedFS, list those."""
        remove = self.system.rm_file if self._has_buckets else self.system.rmdir
        with contextlib.suppress(FileNotFoundError), self._asking("delete", key):
            for name in self.names_in(key):
                if self.size(key / name) is not None:  # another job has written it meanwhile
                    return
                self.delete_folders(key / name)
            remove(str(key))

    def check_exists(self, key: PurePosixPath) -> None:
        if self._has_buckets:
            with (
                self._asking("find", bucket := PurePosixPath(key.parts[0])),
                contextlib.suppress(PermissionError),
            ):
                self.system.info(str(bucket))  # rights to a prefix alone do not cover this

    @property
    def _has_buckets(self) -> bool:
        return self.start.partition("://")[0] in _EXTRAS

    @contextlib.contextmanager
    def _asking(self, verb: str, key: PurePosixPath) -> Iterator[None]:
        """Explain the libraries' errors, which have no common base. A missing file stays an OSError."""
        try:
            yield
        except Exception as error:
            is_missing = isinstance(error, FileNotFoundError)
            if is_missing and verb not in ("write", "find"):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.describe(key)) from None
            cure = "check the credentials, their rights and the endpoint, on every machine"
            raise StoreError(
                f"cannot {verb} {self.describe(key)} ({type(error).__name__}: {error}); "
                f"{'check the name of the bucket, or create it' if is_missing else cure}"
            ) from error


def bucket_of(path: RemotePath) -> Bucket:
    """Return the store of a path that only worker 0 changes, and that therefore is no relay."""
    assert isinstance(path.store, Bucket)
    return path.store


def check_bucket_exists(path: AnyPath) -> None:
    """Raise if a path lies in a bucket that is missing, which a listing takes for an empty folder."""
    if isinstance(path, RemotePath):
        bucket_of(path).check_exists(path.key)
