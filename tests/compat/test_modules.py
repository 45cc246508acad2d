"""Accelerate's submodules and their functions, beside Accelerate's own."""

import collections
import importlib
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from abreast import compat
from tests.compat.test_accelerator import both, on_cpu
from tests.oracles.plain import Stream, assert_close, device, rank, size
from tests.support.pool import on

MODULES = ["data_loader", "launchers", "optimizer", "scheduler"]
MODULES += [f"utils.{name}" for name in ("dataclasses", "operations", "other", "random", "tqdm")]
Pair = collections.namedtuple("Pair", "first second")


def module_of(library, name):
    return importlib.import_module(f"{library.__name__}.{name}")


@pytest.mark.parametrize("name", MODULES)
def test_names_are_where_accelerate_has_them(name):
    ours, theirs = module_of(compat, name), importlib.import_module(f"accelerate.{name}")
    defined = [key for key, value in vars(ours).items() if getattr(value, "__module__", "") == ours.__name__]
    names = getattr(ours, "__all__", defined)
    assert names and not [key for key in names if not hasattr(theirs, key)]


def test_helpers_for_nested_tensors():
    import accelerate

    def script(library):
        tools = module_of(library, "utils.operations")
        nest = {"pair": Pair(torch.ones(3, 2).bfloat16(), [torch.arange(3)]), "kept": torch.zeros(3)}
        moved = tools.send_to_device(nest | {"text": "a"}, "meta", skip_keys="kept")
        assert isinstance(moved["pair"], Pair) and moved["text"] == "a"
        with pytest.raises(TypeError):
            tools.recursively_apply(torch.neg, ["a"], error_on_other_type=True)
        return [
            [moved["kept"].is_meta, moved["pair"].second[0].is_meta, tools.find_device(moved).type == "meta"],
            tools.concatenate([nest, nest]),
            tools.convert_to_fp32(nest),
            tools.find_batch_size(nest),
            tools.listify(nest),
            tools.recursively_apply(torch.add, nest, 2, alpha=3),
            tools.slice_tensors(nest, slice(1, 3)),
        ]

    assert_close(script(compat), script(accelerate))


@on(3)
def test_prepare_data_loader():
    def script(library):
        state, seen = library.PartialState(cpu=on_cpu()), []
        places = [{}, {"num_processes": 2, "process_index": 1}, {"num_processes": 1}]
        for place, split, even, is_stream in itertools.product(places, *[(False, True)] * 3):
            data = Stream(list(range(23))) if is_stream else range(23)
            loader = module_of(library, "data_loader").prepare_data_loader(
                DataLoader(data, 6, shuffle=not is_stream), split_batches=split, even_batches=even, **place
            )
            seen.append([batch.tolist() for _ in range(2) for batch in loader])
        for options in ({"rng_types": ["generator"]}, {"dispatch_batches": True}, {}):
            torch.manual_seed(rank())
            loader = module_of(library, "data_loader").prepare_data_loader(
                DataLoader(range(23), 4, shuffle=True), state.device, put_on_device=True, **options
            )
            accelerator = library.Accelerator(cpu=on_cpu())
            seen.append([accelerator.gather_for_metrics(batch).tolist() for batch in loader])
        return seen

    theirs, ours = both(script)
    assert ours == theirs


@on(3)
@pytest.mark.parametrize("name", ["gather", "reduce", "broadcast", "pad_across_processes"])
def test_debug_mode_names_the_shapes(name):
    def script(library):
        state, tools = library.PartialState(cpu=on_cpu()), module_of(library, "utils.operations")
        assert not state.debug
        state.debug = True
        shape = (2, 2) if rank() < size() - 1 else (2,) if name == "pad_across_processes" else (3, 2)
        with pytest.raises(tools.DistributedOperationException):
            getattr(tools, name)({"own": torch.ones(shape, device=device())})
        result = getattr(tools, name)(torch.full((2,), rank(), device=device()).double())
        state.debug = False
        return result

    assert_close(*both(script))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"project_config": compat.ProjectConfiguration("folder", logging_dir="s3://b/x")},
        lambda: {"kwargs_handlers": [compat.ProfileKwargs(output_trace_dir="s3://b/x")]},
    ],
)
def test_urls_are_refused(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"), compat.Accelerator(**options()).profile():
        pass
    assert not list(tmp_path.iterdir())
