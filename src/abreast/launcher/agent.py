"""torch's elastic agent, made quick to stop, quiet, and private on one machine."""

import contextlib
import os
import secrets
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from abreast.launcher import failures, running_saves, script_worker

LOOPBACK = "127.0.0.1"
_SETTLE_SECONDS = 0.3  # for the worker that caused a failure to leave its note
_GRACE_SECONDS = 3.0  # between SIGTERM and SIGKILL, after a failure


class LoopbackRendezvous(RendezvousHandler):
    """A rendezvous for one machine, with a new store for each attempt on a port that only it can reach."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._run_id = secrets.token_hex(8)
        self._store: Any = None

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        if self._store is None or not self._port:
            listener = socket.create_server((LOOPBACK, self._port), backlog=socket.SOMAXCONN)
            port = listener.getsockname()[1]
            self._store = dist.TCPStore(
                LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        return RendezvousInfo(self._store, 0, 1, RendezvousStoreInfo(LOOPBACK, self._store.port))

    def get_backend(self) -> str:
        return "loopback"

    def get_run_id(self) -> str:
        return self._run_id

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        """Do nothing, since no other machine can join."""

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True


class Agent(LocalElasticAgent):
    """Runs one machine's workers, finds the first failure among them, and lets saves end before it kills."""

    def __init__(self, notes: Path, stop_seconds: float, **options: Any) -> None:
        super().__init__(**options)
        self.failures: list[failures.Failure] = []
        self.notes = notes
        self._root = notes
        self._stop_seconds = stop_seconds
        self._deadline: float | None = None
        self._processes: dict[int, Any] = {}  # by rank

    def forward(self, number: int, _: Any = None) -> None:
        """Pass a request to stop on to the workers, who may save first."""
        self._remaining_restarts = 0
        if not self._processes:
            raise SystemExit(128 + number)
        if number == signal.SIGTERM and self._deadline is None:
            self._deadline = time.monotonic() + self._stop_seconds
        for process in self._processes.values():
            process.send_signal(number)

    def sweep(self) -> None:
        """Kill each worker's process group, which holds its loader workers even after its death."""
        self._signal_groups(signal.SIGKILL)

    def _signal_groups(self, number: int) -> None:
        for process in self._processes.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is gone
                os.killpg(process.pid, number)

    def _let_workers_end(self) -> None:
        """Wait briefly for workers that have been told to end, and within `stop_seconds` for their saves."""
        deadline = self._deadline or time.monotonic() + self._stop_seconds
        self._wait(_GRACE_SECONDS)
        if not self._is_saving():
            return
        print("abreast: waiting for a save to end", file=sys.stderr, flush=True)
        while self._is_saving():
            if time.monotonic() > deadline:
                self._say_save_is_lost()
                return
            time.sleep(0.05)
        self._wait(_GRACE_SECONDS)

    def _say_save_is_lost(self) -> None:
        print(
            f"abreast: a save has not ended within {self._stop_seconds:g} s, and is "
            "lost; earlier checkpoints are untouched. Raise --shutdown-timeout",
            file=sys.stderr,
            flush=True,
        )

    def _is_saving(self) -> bool:
        return len(self._exit_codes()) < len(self._processes) and running_saves.is_any_under_way(self.notes)

    def _invoke_run(self, role: str = "default") -> Any:
        try:
            return super()._invoke_run(role)
        except BaseException as error:
            try:  # torch would do the same, and wait half a minute whether or not anything is saved
                self._signal_groups(getattr(error, "sigval", signal.SIGTERM))
                self._let_workers_end()
            finally:
                self.sweep()
            raise

    def _start_workers(self, worker_group: Any) -> dict[int, Any]:
        if self.failures:
            print(
                failures.describe(self.failures), "abreast: restarting", sep="\n", file=sys.stderr, flush=True
            )
        self.failures, self.notes = [], self._root / secrets.token_hex(4)
        self.notes.mkdir()
        os.environ.update({script_worker.NOTES: str(self.notes), running_saves.FOLDER: str(self.notes)})
        os.environ[script_worker.PARENT] = str(os.getpid())
        pids: dict[int, Any] = super()._start_workers(worker_group)
        handlers = self._pcontext.subprocess_handlers  # type: ignore[union-attr]
        self._processes = {w.global_rank: handlers[w.local_rank].proc for w in worker_group.workers}
        return pids

    def _monitor_workers(self, worker_group: Any) -> Any:
        if self._deadline is not None and time.monotonic() > self._deadline:
            if self._is_saving():
                self._say_save_is_lost()
            self.sweep()
            self._wait(_GRACE_SECONDS)
        if any(self._exit_codes().values()) or any(self.notes.glob("*.json")):
            running_saves.tell_of_failure(self.notes)
            self._wait(_SETTLE_SECONDS)
            self.failures = failures.collect(self.notes, self._exit_codes())
            if self.failures[0].consequence:  # the worker that left is still winding down
                self._wait(_GRACE_SECONDS)
                self.failures = failures.collect(self.notes, self._exit_codes())
            noted = {failure.rank for failure in self.failures}
            for rank, process in self._processes.items():
                if rank not in noted:  # the others are already on their way out
                    process.terminate()
            self._let_workers_end()
            self.sweep()
            self._wait(_GRACE_SECONDS)
        result = super()._monitor_workers(worker_group)
        if result.is_failed() and not self.failures:  # it happened just now
            codes = {rank: code for rank, code in self._exit_codes().items() if code != -signal.SIGTERM}
            self.failures = failures.collect(self.notes, codes) or failures.collect(
                self.notes, self._exit_codes()
            )
            self.sweep()
        return result

    def _exit_codes(self) -> dict[int, int]:
        return {rank: p.returncode for rank, p in self._processes.items() if p.poll() is not None}

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while len(self._exit_codes()) < len(self._processes) and time.monotonic() < deadline:
            time.sleep(0.02)
