"""Which worker stands where."""

import weakref

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from abreast import _torch
from abreast.comm.calls import Call, Op
from abreast.comm.communicators import Loan
from abreast.comm.group import WorkerGroup


class Topology:
    """A run's workers as a `DeviceMesh`. All of them must make it together.

    - Along `data`, workers get different samples.
    - Along `sequence`, workers get the same samples, and split each one's sequence.

    The last axis varies fastest, so that workers which share sequences are neighbours. Every worker
    holds the whole model, and so gradients are reduced over all of `workers`. One worker has no mesh.
    """

    def __init__(self, workers: WorkerGroup, sequence_parallel: int) -> None:
        if workers.size % sequence_parallel:
            raise ValueError(
                f"sequence_parallel={sequence_parallel} does not divide the {workers.size} worker(s); "
                f"launch a multiple of {sequence_parallel}, or choose a divisor of {workers.size}"
            )
        self.workers = workers
        self.mesh: DeviceMesh | None = None
        self.data_rank, self.data_size = 0, 1
        self._loans: list[weakref.finalize[[], Topology]] = []  # each gives a process group back
        self._sequence_group: dist.ProcessGroup | None = None
        if workers.size > 1:
            self.mesh = mesh = _torch.device_mesh(workers.device, {"data": -1, "sequence": sequence_parallel})
            coordinate = mesh.get_coordinate()
            assert coordinate is not None
            self.data_rank = coordinate[0]
            self.data_size = mesh.size(0)
            if sequence_parallel > 1:
                self._sequence_group = self._borrow_process_group(mesh, "sequence")
        self.sequence = WorkerGroup(
            self._sequence_group, workers.device, share_memory=workers.share_memory, parent=workers
        )

    @property
    def sequence_process_group(self) -> dist.ProcessGroup | None:
        """None only where there is no process group at all, since to torch None means all workers."""
        if self._sequence_group is None and dist.is_initialized():
            # A group of one needs nobody else, not even to be made.
            self._sequence_group = dist.ProcessGroup(dist.HashStore(), 0, 1)  # type: ignore[call-arg]
        return self._sequence_group

    @property
    def bytes_sent(self) -> int:
        return self.workers.bytes_sent + self.sequence.bytes_sent

    def close(self) -> None:
        self.sequence.close()
        for give_back in self._loans:
            give_back()
        self.workers.close()

    def _borrow_process_group(self, mesh: DeviceMesh, axis: str) -> dist.ProcessGroup:
        """The mesh could make it, but not with the run's timeout, and only together with all other axes'."""
        assert mesh.mesh_dim_names is not None
        ranks = mesh.mesh.movedim(mesh.mesh_dim_names.index(axis), -1).flatten(0, -2)

        def all_gather(message: bytes) -> list[bytes]:
            return list(self.workers.all_gather_object(Call(Op.RUN, axis), message).values())

        loan = Loan(ranks.tolist(), self.workers.watch, all_gather)
        self._loans.append(weakref.finalize(self, loan.give_back))
        return loan.group
