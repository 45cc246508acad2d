"""Noticing results that a script has read from one worker's share, and has never pooled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from abreast._util.nested import leaves, tensors_in
from abreast.data.passes import Pass
from abreast.loss import claims
from abreast.loss.batches import NO_BATCH, Origin
from abreast.loss.watch import formulas
from abreast.loss.watch.marks import Common, Mark, Mixed, Rows, follows_share
from abreast.loss.watch.program import Program
from abreast.loss.watch.scene import Scene
from abreast.loss.watch.sites import Site
from abreast.loss.watch.terms import Term

_NUM_READS = 16  # the numbers whose marks are remembered


@dataclass
class _Read:
    """What one line has read in one pass."""

    mark: Rows | Term | Mixed  # the latest
    turns: set[int]
    has_filler: bool = False
    after: int = 0  # so many batches
    total: float = 0  # of the numbers that it has read

    def is_result_of(self, own: Pass) -> bool:
        """Say whether it is still unpooled, and more than a look at a few of a model's outputs."""
        if isinstance(self.mark, Rows):
            return len(self.turns) > 1 or own.num_turns == 1 or self.mark.origin.is_joined
        return not self.mark.was_pooled

    def is_covered_by(self, has_rows: bool, origin: Origin) -> bool:
        """Say whether pooling a tensor of its pass pools what was read."""
        if isinstance(self.mark, Rows):
            return has_rows
        return self.mark.was_pooled or (self.mark.origin.is_joined and origin.is_joined)


class Results:
    """Follows what the script reads of its shares, and what it pools."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._reads: dict[tuple[Pass, Site], _Read] = {}
        self._pooled: set[Pass] = set()
        self._counted_fillers: set[Pass] = set()  # in whose filler the script has read a value or a length
        self._complaint: str | None = None

    def note_read(self, tensor: torch.Tensor, mark: Rows | Term | Mixed, result: object) -> None:
        """Take note of a tensor of a share that the script has turned into a Python object, `result`."""
        scene, own = self._scene, mark.origin.newest_pass
        if own is None:
            return
        if not isinstance(mark, Rows):
            scene.latest_reads = [(result, mark), *scene.latest_reads[: _NUM_READS - 1]]
        if not follows_share(mark):
            return
        self._note_number(mark, result)
        if scene.per_worker or own.source.is_per_worker or own.source.plan.size == 1:
            return
        if own.trained or torch.is_grad_enabled():
            scene.steered_at = scene.site
        is_choice = tensor.dtype == torch.bool and not tensor.ndim and not isinstance(mark, Rows)
        if scene.depth or is_choice or not (mark.is_learned or isinstance(mark, Term)):
            return
        read = self._reads.setdefault((own, scene.site), _Read(mark, set()))
        read.mark, read.after = mark, scene.num_batches
        read.total += result if isinstance(result, (int, float)) else 0
        read.has_filler |= mark.origin.has_filler
        if len(read.turns) < 2:
            read.turns.add(own.turn)

    def _note_number(self, mark: Rows | Term | Mixed, result: object) -> None:
        """Remember what was read, for the numbers and the branches of the batch's loss."""
        scene, counts = self._scene, self._scene.counts
        scene.has_left_torch = True
        if isinstance(mark, Term) and any(leaf.has_graph for leaf in Program(mark).leaves.values()):
            counts.has_read_a_result = True
        if isinstance(result, bool):
            counts.note_choice(scene.site)
        elif isinstance(result, (int, float)) and isinstance(mark, Rows):
            counts.note_sample(scene.site, result)
        elif isinstance(result, (int, float)) and not isinstance(mark, Rows) and mark.is_additive:
            counts.note(scene.site, result, is_length=False)

    def leave_batch(self, is_followed: bool) -> None:
        """Take note of a filler whose length the script has read. Another batch may follow."""
        scene = self._scene
        self._counted_fillers = {own for own in self._counted_fillers if own.active or not is_followed}
        if scene.current.has_filler and (scene.counts.reads or scene.has_left_torch):
            self._counted_fillers.update(own.origin for own in scene.current.batches if own.info.is_filler)

    def end_collecting(self, marks: Sequence[Mark | None] = (None,)) -> None:
        """End a look of `run.share`, if a value with these marks may have been collected over its turns."""
        if not self._scene.sharer.is_used:
            return
        origins = [mark.origin for mark in marks if isinstance(mark, (Rows, Term, Mixed))]
        passes = {batch.origin for origin in origins if origin.is_joined for batch in origin.batches}
        if len(origins) < len(marks) or not marks:
            passes |= {own for (own, _), read in self._reads.items() if len(read.turns) > 1}
        self._scene.sharer.end_look(among=passes)

    def note_pooled(self, value: object, marks: Sequence[Mark | None], origin: Origin) -> list[Pass]:
        """Take note of a value that is pooled, and return the ended passes whose reads it may be made of.

        `marks` are those of its tensors. A part with none may be made of anything that was read.
        """
        passes = {batch.origin for batch in origin.batches}
        self._pooled |= passes
        self._scene.keep_watching()
        # A number that is just the total of what a line has read is made of nothing else.
        is_number = isinstance(value, (int, float)) and bool(value)
        sources = [read for read in self._reads.values() if is_number and read.total == value]
        for mark in (*marks, *(read.mark for read in sources)):
            for term in Program(mark).nodes if isinstance(mark, Term) else [mark]:
                if isinstance(term, (Term, Mixed)):
                    term.was_pooled = True
        is_known = [isinstance(mark, (Rows, Term, Mixed)) and mark.origin.is_known for mark in marks]
        is_followed = all(is_known) and len(marks) >= len(leaves(value))
        has_rows, ended = any(isinstance(mark, Rows) and mark.is_learned for mark in marks), []
        since = max((batch.number for batch in origin.batches if batch.origin.active), default=0)
        for (own, site), read in list(self._reads.items()):
            if sources and not any(read is source for source in sources):
                continue
            if is_followed and own in passes and read.is_covered_by(has_rows, origin):
                del self._reads[own, site]
            elif not is_followed and (own in passes or (not own.active and read.after > since)):
                del self._reads[own, site]
                ended += [] if own.active else [own]
                if read.has_filler:
                    self._counted_fillers.add(own)
        return ended

    def find_counted_filler(self, call: str, excused: Sequence[Pass]) -> str | None:
        """Object to a Python number that is pooled after its pass, if a filler may have gone into it."""
        suspects = self._counted_fillers if call == "sum" else self._counted_fillers.intersection(excused)
        if any(not own.active and not own.knows_of_fillers for own in suspects):
            return (
                f"{call} got a value that was added up in Python over a pass in which a worker had a filler, "
                "whose samples it may have counted; call run.sum or a meter's add inside the loop, keep the "
                "total a tensor, or take only the first loader.num_real rows. For a value of other data, "
                "pass batch=()"
            )
        return None

    def collective(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a collective of the script's own, or of a library such as torchmetrics, without fillers."""
        scene, name, tensors = self._scene, function.__name__, tensors_in(args)
        sent = tensors[-1:] if name.startswith("all_gather") else tensors[:1]
        for tensor in sent:
            if follows_share(mark := scene.marks.get(tensor)) or not scene.depth:
                self._before_sending(tensor, mark)
        result = function(*args, **kwargs)
        scene.has_gathered_by_hand |= "gather" in name
        received = [tensor for tensor in tensors if len(tensors) == 1 or tensor is not sent[0]]
        for tensor in received:
            if kwargs.get("group") in (None, dist.group.WORLD) or not isinstance(
                scene.marks.get(tensor), Rows
            ):
                scene.marks.set(tensor, Common.GATHERED)
        return result

    def _before_sending(self, tensor: torch.Tensor, mark: Mark | None) -> None:
        site, origin = self._scene.site, NO_BATCH if mark is None or isinstance(mark, Common) else mark.origin
        self.end_collecting([mark])
        ended = self.note_pooled(tensor, [mark], origin)
        if not origin.batches:
            if self._counted_fillers and tensor.is_floating_point() and tensor.any():
                ended += self._pooled  # it may be the total weight that goes with a total which was sent
            self._complaint = self._complaint or self.find_counted_filler(f"the collective at {site}", ended)
        elif origin.has_filler and not all(batch.origin.knows_of_fillers for batch in origin.batches):
            real = None if isinstance(mark, Rows) else formulas.real_part(tensor.detach(), mark)
            if real is not None:
                tensor.data.copy_(real)
            elif not self._scene.depth:
                self._complaint = (
                    f"{site} sends rows of a filler to other workers, who take them for samples; use "
                    "run.gather or run.sum"
                )

    def take_complaint(self) -> str | None:
        """Return what is wrong with the passes that have ended, if anything, and forget them."""
        self.end_collecting()
        scene, complaint, self._complaint = self._scene, self._complaint, None
        if scene.complaint is not None:
            complaint, scene.complaint = claims.mixed(scene.complaint), None
        for (own, site), read in list(self._reads.items()):
            if own.active:
                continue
            del self._reads[own, site]
            is_needed = read.mark.is_learned or own not in self._pooled
            if (
                not own.trained
                and (own.exhausted or own.num_turns > 1)
                and read.is_result_of(own)
                and is_needed
            ):
                complaint = complaint or _never_pooled(site, own)
        self._pooled = {own for own in self._pooled if own.active}
        self._counted_fillers = {own for own in self._counted_fillers if own.active}
        return complaint


def _never_pooled(site: Site, own: Pass) -> str:
    of, apart = f"loader {own.source.number}", "use run.prepare_loader(loader, per_worker=True)"
    if own.source.is_given:
        of, apart = "a batch", "read them inside `with run.per_worker():`"
    return (
        f"{site} reads a result of one worker's share of {of}, which is never pooled, so it covers only a "
        "part of the data. On every worker, give it to run.sum, run.mean, run.gather or a meter, and so too "
        f"a count of samples that it is divided by. To keep each worker's results apart, {apart}"
    )
