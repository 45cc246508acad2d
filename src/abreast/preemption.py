"""Turning SIGTERM and SIGUSR1 into a request to stop at the next update."""

import os
import signal
import threading
from types import FrameType
from typing import Any

SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))


class StopRequest:
    """`heard` is this worker's own news; `agreed` turns true on all workers in the same call."""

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

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.heard = True
        if callable(previous := self._previous.get(number)):
            previous(number, frame)


def shield_loader_worker() -> None:
    """Let only the parent end this loader worker.

    Schedulers signal every process of a job, and a loader worker that died of that would crash
    the loop before it could save. It also ends when the parent does.
    """
    if not hasattr(signal, "sigtimedwait"):
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    def wait_for_parent() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(SIGNALS, 0.5)
            if received is not None and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=wait_for_parent, daemon=True).start()
