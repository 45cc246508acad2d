"""The loaders' places and the seeds, in a checkpoint."""

from collections.abc import Sequence

from abreast._util import rng
from abreast.checkpoint.format.lazy_tensors import copied
from abreast.checkpoint.format.snapshot import State
from abreast.checkpoint.state.generators import GeneratorAssigner
from abreast.checkpoint.state.loader_pairing import LoaderPairing
from abreast.comm.topology import Topology
from abreast.data.position import History
from abreast.data.run_loaders import RunLoaders, SavedLoader
from abreast.data.sharded_stream import merged_lanes
from abreast.data.source import Place

_PLACE = ("epoch", "position", "turn", "source", "draws")  # the fields of a `Place` that are stored


def collect_seeds(loaders: RunLoaders) -> State:
    seeds = loaders.seeds
    rest = {"common": seeds.common, "num_loaders": seeds.num_loaders, "followed": seeds.followed}
    return {"seed": seeds.number, "seeds": rest | {"looks": loaders.order.looks_since_backward}}


def collect(loaders: RunLoaders, schedulers: Sequence[object], is_saved: bool) -> list[State]:
    """Return the signature and the place of each of this worker's loaders."""
    scheduled_epochs = {getattr(scheduler, "last_epoch", None) for scheduler in schedulers}
    saved = []
    for position in loaders.positions:
        place = position.place(scheduled_epochs, is_saved)
        state = {key: getattr(place, key) for key in _PLACE} | {"history": dict(vars(position.history))}
        saved.append({"signature": position.source.signature(), "state": state})
    if is_saved:
        loaders.order.after_save(any(entry["state"]["draws"] is not None for entry in saved))
    return saved


def restore(loaders: RunLoaders, saved: State, topology: Topology, pairing: LoaderPairing) -> None:
    """Restore the seeds, the loaders' places and the global generators. Every worker calls it."""
    workers, assigner, seeds = topology.workers, GeneratorAssigner(topology, saved), loaders.seeds
    seeds.number, rest = saved["seed"], saved["seeds"]
    seeds.common, seeds.num_loaders, seeds.followed = rest["common"], rest["num_loaders"], rest["followed"]

    continued = pairing.continued()
    renumbered = {old: new for new, old in continued.items()}
    olds = []
    for number, entry in enumerate(saved["workers"][assigner.rank]["loaders"]):
        state, everyone = entry["state"], [worker["loaders"][number]["state"] for worker in saved["workers"]]
        if entry["signature"]["split"] != "none":
            # A worker that skipped its last batch, and reads ahead, may have counted one too many.
            state = min([state, *everyone], key=lambda other: (other["epoch"], other["position"]))
            state = merged_lanes(state, everyone) if entry["signature"]["split"] == "shards" else state
        elif number in renumbered:  # each worker has its own order
            present = {"generators": loaders.positions[renumbered[number]].source.generator_states()}
            state = state | {"source": assigner.assign([other["source"] for other in everyone], present)}
        place = Place(*(copied(state[key]) for key in _PLACE))
        olds.append(SavedLoader(entry["signature"], place, History(**state["history"])))

    for number, position in enumerate(loaders.positions):
        if number in continued:
            position.restore(olds[continued[number]].place, olds[continued[number]].history)
        else:  # its number may be a restored loader's, whose order it would then repeat
            position.history.number = seeds.number_next_loader()
    loaders.doubtful = pairing.doubtful()
    unpaired = [old for number, old in enumerate(olds) if number not in renumbered]
    same_workers = len(saved["workers"]) == workers.size
    loaders.unclaimed = [
        old
        for old in unpaired
        if old.place.draws is not None and (same_workers or old.signature["split"] != "none")
    ]
    loaders.between_epochs = [old for old in unpaired if old.place.draws is None and old.history.has_trained]

    random = assigner.assign(
        [worker["random"] for worker in saved["workers"]], loaders.generators.outer_state()
    )
    rng.set_state(copied(random), workers.device)
    loaders.generators.state_to_resume = None
    loaders.generators.state_to_catch_up = copied(saved["workers"][0].get("random_ahead", {})) or None
    if saved["workers"][assigner.rank]["unseeded"]:
        rng.mark_unseeded()
    looks = [renumbered.get(number, number) for number in rest["looks"]]
    inside_a_pass = any(old.place.draws is not None for old in olds)
    loaders.order.after_load(inside_a_pass, any(old.history.has_trained for old in olds), looks)
