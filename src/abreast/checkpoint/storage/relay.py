"""Reaching worker 0's folder from a machine that does not share it.

Requests go through the job's store, so they need no port of their own and no collective, and work in the
background too. Each has a ticket, and a thread of worker 0 serves them in that order. Only a few may wait in
the store at once, which bounds the memory whatever the number of workers.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch.distributed as dist

from abreast.checkpoint.storage import files
from abreast.checkpoint.storage.remote import AnyPath, RemotePath, Store, StoreError, Write
from abreast.comm import Call, WorkerGroup
from abreast.comm.live_store import LiveStore
from abreast.comm.pickling import decode, encode, portable
from abreast.errors import WorkerError

_MESSAGE_BYTES = 1 << 22  # the store takes 8 MiB
_WAITING_MESSAGES = 8

log = logging.getLogger("abreast")


@contextlib.contextmanager
def relayed(workers: WorkerGroup, root: AnyPath, topic: str, is_needed: bool) -> Iterator[AnyPath]:
    """Yield a way to worker 0's `root`. The workers agree on the `topic`, and use it only once.

    Worker 0 says whether any worker needs the relay, and must stay in the block until all are done with it.
    Each other says whether it does itself.
    """
    if not is_needed:
        yield root
        return
    with contextlib.closing(LiveStore(workers, f"relay/{topic}")) as store:
        if workers.rank == 0:
            with contextlib.closing(_Server(store, root)):
                yield root
        else:
            key = root.key if isinstance(root, RemotePath) else PurePosixPath(root.absolute())
            yield RemotePath(Relay(store, key), key)


@contextlib.contextmanager
def as_worker_0_sees(workers: WorkerGroup, call: Call, path: AnyPath, found: object) -> Iterator[AnyPath]:
    """Yield `path`, or a way through worker 0 if that has `found` something else there. All workers enter.

    The block must end with a call that all make.
    """
    everyone = workers.all_gather_object(call, (found, "" if workers.rank else secrets.token_hex(8)))
    expected, topic = everyone[0]
    differing = [rank for rank, (other, _) in everyone.items() if other != expected]
    is_needed = bool(differing) if workers.rank == 0 else workers.rank in differing
    with relayed(workers, path, topic, is_needed) as view:
        yield view


def unrelayed(path: AnyPath) -> AnyPath:
    """Return this machine's own path in the place of one that leads through worker 0."""
    return Path(path.key) if isinstance(path, RemotePath) and isinstance(path.store, Relay) else path


class Relay(Store):
    """Worker 0's files, under the paths that they would have on this machine."""

    max_read = _MESSAGE_BYTES

    def __init__(self, store: LiveStore, root: PurePosixPath) -> None:
        self._store = store
        self._root = root

    def describe(self, key: PurePosixPath) -> str:
        return str(key)

    def size(self, key: PurePosixPath) -> int | None:
        return self._ask("size", key)  # type: ignore[no-any-return]

    def names_in(self, key: PurePosixPath) -> list[str]:
        return self._ask("names_in", key)  # type: ignore[no-any-return]

    def versions_under(self, key: PurePosixPath) -> dict[str, str]:
        return self._ask("versions_under", key)  # type: ignore[no-any-return]

    def read(self, key: PurePosixPath, start: int, stop: int) -> bytes:
        return self._ask("read", key, start, stop)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def creating(self, key: PurePosixPath, size: int) -> Iterator[Write]:
        pending = bytearray()

        def write(chunk: Any) -> None:
            pending.extend(chunk)
            while len(pending) >= _MESSAGE_BYTES:
                self._ask("append", key, pending[:_MESSAGE_BYTES])
                del pending[:_MESSAGE_BYTES]

        self._ask("create", key, size)
        yield write
        self._ask("append", key, pending)
        self._ask("finish", key)

    def _ask(self, action: str, key: PurePosixPath, *arguments: object) -> Any:
        store, name = self._store, files.name_within(self._root, key)
        try:
            with store.noticing_loss():
                ticket = store.keys.add("tickets", 1)
                store.wait_for(0, lambda: store.keys.add("served", 0) >= ticket - _WAITING_MESSAGES)
                store.keys.set(f"request/{ticket}", encode((action, name, arguments)))
                answer = decode(store.read(0, f"answer/{ticket}"))
                store.keys.delete_key(f"answer/{ticket}")
        except WorkerError as error:
            raise StoreError(f"cannot reach {key} through worker 0: {error}") from error
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Server:
    """Worker 0's side of a `Relay`. Its actions are the methods that take a path."""

    def __init__(self, store: LiveStore, root: AnyPath) -> None:
        self._keys = store.keys.clone()
        self._root = root.absolute()
        self._open: dict[AnyPath, tuple[contextlib.ExitStack, Write]] = {}
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="abreast relay", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ended.set()
        self._thread.join()

    def size(self, path: AnyPath) -> int | None:
        return None if path.is_dir() else files.size_of(path)

    def names_in(self, path: AnyPath) -> list[str]:
        return [inner.name for inner in path.iterdir()] if path.is_dir() else []

    def versions_under(self, path: AnyPath) -> dict[str, str]:
        return files.versions_under(path)

    def read(self, path: AnyPath, start: int, stop: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def create(self, path: AnyPath, size: int) -> None:
        stack = contextlib.ExitStack()
        self._open[path] = stack, stack.enter_context(files.creating(path, size))

    def append(self, path: AnyPath, chunk: bytes) -> None:
        self._open[path][1](chunk)

    def finish(self, path: AnyPath) -> None:
        self._open.pop(path)[0].close()

    def _serve(self) -> None:
        ticket, idle_since = 1, time.monotonic()
        try:
            while not self._ended.is_set():
                if self._keys.check([f"request/{ticket}"]):
                    self._answer(ticket)
                    ticket, idle_since = ticket + 1, time.monotonic()
                else:
                    self._ended.wait(min(0.0002 + (time.monotonic() - idle_since) / 20, 0.05))
        except dist.DistError as error:
            log.debug("the relay has lost its store, as its clients will: %s", error)

    def _answer(self, ticket: int) -> None:
        action, name, arguments = decode(self._keys.get(f"request/{ticket}"))
        self._keys.delete_key(f"request/{ticket}")
        try:
            answer = getattr(self, action)(self._root / name, *arguments)
        except NotADirectoryError as error:
            answer = FileNotFoundError(*error.args)
        except Exception as error:  # the client raises it
            answer = portable(error)
        self._keys.set(f"answer/{ticket}", encode(answer))
        self._keys.add("served", 1)
