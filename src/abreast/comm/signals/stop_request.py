"""Turning SIGTERM and SIGUSR1 into a request to stop at the next update, or into a later death."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from types import FrameType
from typing import Any

from abreast.comm.signals import fork_server

SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
_DELAYED = (*SIGNALS, signal.SIGHUP) if hasattr(signal, "SIGHUP") else SIGNALS

_awaited: dict[threading.Event, int] = {}  # what must be set before a process may die, and which process
_hearers: dict[threading.Event, Callable[[int], None]] = {}  # of those that are set only after a signal


class StopRequest:
    """Whether a signal has asked the job to stop.

    `heard` is true once this worker has got one. `agreed` turns true on all workers in the same call.
    """

    def __init__(self) -> None:
        self.heard = False
        self.agreed = False
        self._previous: dict[int, Any] = {}

    def listen(self) -> None:
        """Catch the signals from now on. Until then they end the process as usual."""
        if not self._previous and threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in SIGNALS}

    def close(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)
        _choose_handler()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.heard = True
        if callable(previous := self._previous.get(number)):
            previous(number, frame)


def delay_death_for(done: threading.Event, on_signal: Callable[[int], None] | None = None) -> None:
    """Make a signal that would end the process at once wait until another thread has set `done`.

    With `on_signal`, that hears of the signal and the loop goes on. The thread must then send it again.
    """
    _awaited[done] = os.getpid()
    if on_signal is not None:
        _hearers[done] = on_signal
    _choose_handler()


def stop_delaying_for(done: threading.Event) -> None:
    _hearers.pop(done, None)
    _awaited.pop(done, None)
    _choose_handler()


def is_death_delayed() -> bool:
    """Whether this process has yet to finish something that it must not end without."""
    return any(process == os.getpid() and not done.is_set() for done, process in list(_awaited.items()))


def _choose_handler() -> None:
    """Install or remove `_die_later`, for the signals that nobody else handles."""
    if threading.current_thread() is threading.main_thread():
        for number in _DELAYED:
            if signal.getsignal(number) in (signal.SIG_DFL, _die_later):
                signal.signal(number, _die_later if _awaited else signal.SIG_DFL)


def _die_later(number: int, frame: FrameType | None) -> None:
    if signal.getsignal(number) != _die_later:
        return  # a newer handler has called it, and means the process to live
    if hearers := [
        hear for done, hear in _hearers.items() if _awaited[done] == os.getpid() and not done.is_set()
    ]:
        for hear in hearers:
            hear(number)
        return
    while is_death_delayed():
        time.sleep(0.01)  # an event's `wait` needs a lock, which the interrupted code may hold
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextlib.contextmanager
def starting_loader_workers(start_method: str) -> Iterator[None]:
    """Block the signals in processes that start in here, from the first and on all of their threads.

    A fork server would keep them blocked in its other children too, so it gets a module instead.
    """
    if start_method == "forkserver":
        fork_server.preload("abreast.comm.signals.in_fork_server")
    if start_method == "forkserver" or not hasattr(signal, "sigtimedwait"):
        yield
        return
    if start_method == "spawn":
        resource_tracker.ensure_running()  # starting it would unblock SIGTERM
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_loader_worker() -> None:
    """Let only the process that runs the loop end this loader worker.

    Schedulers signal every process of a job, and a loader worker that died of that would crash
    the loop before it could save. It also ends when that process does.
    """
    owner = multiprocessing.parent_process()
    if owner is None or not hasattr(signal, "sigtimedwait"):
        return
    parent = os.getppid()  # the owner, or else its fork server
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def owner_lives() -> bool:
        return os.getppid() == parent if parent == owner.pid else owner.is_alive()

    def wait_for_owner() -> None:
        while owner_lives():
            received = signal.sigtimedwait(SIGNALS, 0.5)
            if received is not None and received.si_pid == owner.pid:
                break
        os._exit(0)

    threading.Thread(target=wait_for_owner, daemon=True).start()
