"""Writing a checkpoint in a thread beside the loop, which the process waits for before it ends."""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable

from abreast._util import exits
from abreast.comm.signals import stop_request
from abreast.launcher import running_saves

log = logging.getLogger("abreast")

_unreported: dict["BackgroundWrite", int] = {}  # the process id of each whose error was not yet raised


class BackgroundWrite:
    """Runs `write` in a thread. Python's exit, stop signals and the launcher all wait for it."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._error: Exception | None = None
        self._done = threading.Event()
        self._announcement = contextlib.ExitStack()
        self._announcement.enter_context(running_saves.announced())
        threading.Thread(target=self._run, args=(write,), name="abreast saving", daemon=False).start()
        stop_request.delay_death_for(self._done)
        exits.call_at_end(self._done.wait)

    def finish(self) -> Exception | None:
        """Wait for the write, and return its error, which the caller must then raise."""
        self._done.wait()  # not `Thread.join`, which marks the thread as ended if it is interrupted
        stop_request.stop_delaying_for(self._done)
        exits.cancel(self._done.wait)
        _unreported.pop(self, None)
        return self._error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            log.error("abreast: a save in the background has failed: %s", error)
            error.add_note("(from the save that was started earlier, with wait=False)")
            self._error, _unreported[self] = error, os.getpid()
        finally:
            self._announcement.close()
            self._done.set()


@atexit.register
def _fail_if_a_write_failed() -> None:
    """End with exit code 1 if a failed write was never raised. By now only `_exit` can set the code."""
    if os.getpid() in _unreported.values():
        sys.stdout.flush()
        print("abreast: the last checkpoint was not written; the cause is above", file=sys.stderr, flush=True)
        os._exit(1)
