"""The same scripts under Accelerate itself and under `abreast.compat`."""

import itertools
import json
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from abreast import compat
from abreast.compat import Accelerator, DDPCommunicationHookType, DistributedType
from tests.oracles.plain import (
    Stream,
    assert_close,
    assert_replicas_equal,
    device,
    everyone,
    mlp,
    mse,
    rank,
    samples,
    seeded,
    size,
    snapshot,
)
from tests.support.pool import on
from tests.support.saving import cases

THREE = pytest.param(3, marks=pytest.mark.slow)


def on_cpu():
    return device().type == "cpu"


def both(script):
    """The script's result under Accelerate, and under ours."""
    import accelerate
    from accelerate.state import AcceleratorState, GradientState

    results = []
    for library in (accelerate, compat):
        AcceleratorState._reset_state(True)  # noqa: SLF001
        GradientState._reset_state()  # noqa: SLF001
        library.utils.set_seed(3)
        results.append(script(library))
    torch.set_num_threads(1)
    return results


@pytest.mark.sampled
@on(2, THREE)
@cases("kind", quick=["shuffled", "stream", "stream, not dispatched"], slow=["in order", "seedable"])
def test_same_batches(kind):
    def script(library):
        seen = {}
        for split, even in itertools.product((False, True), repeat=2):
            dispatch = False if "not" in kind else None
            config = library.DataLoaderConfiguration(
                split, dispatch, even, use_seedable_sampler=kind == "seedable"
            )
            accelerator = library.Accelerator(cpu=on_cpu(), dataloader_config=config)
            assert accelerator.num_processes == size()
            for count, drop_last in itertools.product((1, 5, 6, 7, 13, 18, 20, 37), (False, True)):
                if "stream" in kind and count < 6 * size():
                    continue  # Accelerate raises, or hands out empty batches
                rows = Stream(range(count)) if "stream" in kind else range(count)
                source = DataLoader(rows, 6, shuffle=kind in ("shuffled", "seedable"), drop_last=drop_last)
                loader = accelerator.prepare(source)
                seen[split, even, count, drop_last] = epochs = [
                    [batch.tolist() for batch in loader] for _ in range(2)
                ]
                if library is compat and "stream" not in kind:
                    assert len(loader) == len(epochs[0])
                if library is compat and even and not drop_last:
                    scored = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
                    assert sorted(scored.tolist()) == list(range(count))
                elif even and not drop_last:
                    list(loader)
        return seen

    theirs, ours = both(script)
    assert [(key, theirs[key], ours[key]) for key in theirs if theirs[key] != ours[key]][:1] == []


@on(2, THREE)
@cases("accumulation, split", quick=[(3, False), (2, True)], slow=[(1, False)])
def test_same_weights_and_learning_rates(accumulation, split):
    def script(library):
        config = library.DataLoaderConfiguration(split_batches=split)
        accelerator = library.Accelerator(
            cpu=on_cpu(), gradient_accumulation_steps=accumulation, dataloader_config=config
        )
        model = mlp(seed=rank())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
        loader = DataLoader(samples(77), 6, shuffle=True)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        log = []
        for _ in range(2):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := mse(model, batch))
                    if accelerator.sync_gradients:
                        log.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                log += [scheduler.get_last_lr(), accelerator.reduce(loss.detach(), "mean")]
                log.append(accelerator.gather_for_metrics({"y": batch[1]}))
        return snapshot(accelerator.unwrap_model(model)), log

    assert_close(*both(script))


@on(3)
def test_same_operations():
    def script(library):
        accelerator, results = library.Accelerator(cpu=on_cpu()), []
        own = torch.full((2, 1 + rank()), rank(), device=device())
        for first in (False, True):
            padded = accelerator.pad_across_processes({"x": own}, dim=1, pad_index=-1, pad_first=first)
            results.append(accelerator.gather(padded)["x"].tolist())
        results += [accelerator.gather(own.sum()).tolist(), accelerator.reduce([own.sum()])[0].item()]
        results += [accelerator.gather_for_metrics([f"w{rank()}"]), library.utils.gather_object([rank()])]
        for inputs, pad in itertools.product([list("abcd"), {"k": [1, 2]}], (False, True)):
            with accelerator.split_between_processes(inputs.copy(), apply_padding=pad) as part:
                results.append(part)
        loader = accelerator.skip_first_batches(accelerator.prepare(DataLoader(range(20), 2)), 2)
        results += [[batch.tolist() for batch in loader], len(loader)]
        with accelerator.main_process_first():
            results += [
                accelerator.is_main_process,
                accelerator.process_index,
                accelerator.distributed_type.value,
            ]
        accelerator.wait_for_everyone()
        return results

    theirs, ours = both(script)
    assert ours == theirs


HOOKS = [
    (hook, wrapper) for hook in DDPCommunicationHookType for wrapper in list(DDPCommunicationHookType)[:3]
]


@on(2)
@pytest.mark.parametrize(("hook", "wrapper"), HOOKS)
def test_every_hook_with_every_wrapper(hook, wrapper):
    def gradient(model):
        model.zero_grad()
        model(torch.randn(30, 20, generator=seeded(rank())).float().to(device())).square().mean().backward()
        return next(model.parameters()).grad.clone()

    def layer():
        torch.manual_seed(0)
        return nn.Linear(20, 40, bias=False).float()

    low_rank = "power_sgd" in hook
    options = {"matrix_approximation_rank": 2, "start_powerSGD_iter": 2} if low_rank else {}
    handler = compat.DistributedDataParallelKwargs(
        comm_hook=hook, comm_wrapper=wrapper, comm_state_option=options
    )
    model = Accelerator(cpu=on_cpu(), kwargs_handlers=[handler]).prepare(layer())
    expected = gradient(DistributedDataParallel(layer().to(device())))
    results = [gradient(model) for _ in range(3)]
    errors = [((result - expected).norm() / expected.norm()).item() for result in results]
    assert max(errors[:2]) < (1e-2 if "bf16" in (hook, wrapper) else 1e-3)
    assert errors[2] > (0.3 if low_rank else 1e-5 if hook != "no" else -1)
    if low_rank:
        # PowerSGD projects the mean onto a subspace, so the result and its error are at right angles.
        assert errors[2] < 1
        assert errors[2] ** 2 + (results[2].norm() / expected.norm()).item() ** 2 == pytest.approx(
            1, abs=0.02
        )
    else:
        assert errors[2] < (1e-2 if "bf16" in (hook, wrapper) else 1e-3)
    assert_replicas_equal(gradient(model))


@on(2)
def test_join_uneven_inputs_with_two_models():
    accelerator = Accelerator(cpu=on_cpu())
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.Adam([first.weight, second.weight], 0.1)
    first, second, optimizer = accelerator.prepare(first, second, optimizer)
    loaders = [accelerator.prepare(DataLoader(torch.ones(3, 1), 1)) for _ in range(2)]
    seen = []
    with pytest.raises(KeyError), accelerator.join_uneven_inputs([first], even_batches=False):
        assert [loader.batch_sampler.even_batches for loader in loaders] == [False, False]
        raise KeyError
    assert all(loader.batch_sampler.even_batches for loader in loaders)
    with accelerator.join_uneven_inputs([first, second], even_batches=False):
        for index, batch in enumerate(loaders[0]):
            (first(batch) + second(batch)).sum().backward()
            seen.append((index, first.module.weight.grad.item()))
            optimizer.step()
            optimizer.zero_grad()
    assert seen == [[(0, 1), (1, 0.5)], [(0, 1)]][rank()]
    assert_replicas_equal([first, second, optimizer])

    accelerator.prepare(DataLoader(Stream(range(3))))
    with pytest.warns(UserWarning, match="only supported for map-style datasets"):
        with accelerator.join_uneven_inputs([first], even_batches=False):
            assert not loaders[0].batch_sampler.even_batches
    with warnings.catch_warnings(action="error"), accelerator.join_uneven_inputs([first]):
        accelerator.state.distributed_type = DistributedType.FSDP
    with pytest.warns(UserWarning, match="only supported for multi-GPU"):
        with accelerator.join_uneven_inputs([first], even_batches=False):
            assert loaders[0].batch_sampler.even_batches


@on(pytest.param(1, marks=pytest.mark.slow), 2)
@cases("precision", quick=["fp16"], slow=["no"])
def test_save_state_and_resume_mid_epoch(tmp_path, precision):
    def train(stop=None, start=0):
        compat.set_seed(0, device_specific=True)
        project = compat.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2)
        accelerator = Accelerator(
            cpu=on_cpu(), mixed_precision=precision, project_config=project, log_with="jsonl"
        )
        model = nn.Sequential(mlp(), nn.Dropout(0.2)).float()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        loader = DataLoader(samples(8 * size()), 2, shuffle=True, generator=seeded(1))
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        accelerator.register_for_checkpointing(scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 3))
        accelerator.init_trackers("trial", {"lr": 0.01})
        if start:
            accelerator.load_state()
        for epoch in range(start // 4, 3):
            skip = max(start - 4 * epoch, 0)
            for step, batch in enumerate(accelerator.skip_first_batches(loader, skip), 4 * epoch + skip + 1):
                accelerator.backward(loss := mse(model, [tensor.float() for tensor in batch]))
                accelerator.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                accelerator.log({"loss": loss}, step=step)
                if stop:
                    accelerator.save_state()
                if step == stop:
                    return None
        return snapshot(accelerator.unwrap_model(model))

    train(stop=6)
    assert_close(train(start=6), train(), 0)
    everyone(None)
    assert sorted(p.parent.name for p in tmp_path.glob("*/*/model.safetensors")) == [
        "checkpoint_4",
        "checkpoint_5",
    ]
    assert json.loads((tmp_path / "trial/metrics.jsonl").read_text().splitlines()[-1])["step"] == 12


def test_what_is_not_supported_is_refused_by_name():
    class Trainer:
        pass

    for attempt, name in [
        (lambda: Accelerator(deepspeed_plugin=object()), "deepspeed_plugin"),
        (lambda: Accelerator(fsdp_plugin=object()), "fsdp_plugin"),
        (lambda: Accelerator(log_with="comet_ml"), "comet_ml"),
        (compat.DeepSpeedPlugin, "DeepSpeedPlugin"),
        (lambda: Accelerator().prepare(Trainer()), "Trainer"),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            attempt()
    assert not Accelerator(even_batches=False).even_batches


@pytest.mark.slow
def test_notebook_launcher_and_no_import_of_accelerate():
    script = """
import sys, torch
from abreast.compat import Accelerator, PartialState, logging, notebook_launcher

def main(word):
    for _ in range(2):
        accelerator = Accelerator(cpu=True)
        total = accelerator.reduce(torch.tensor(1))
        logging.get_logger("own").warning("%s %s %d", word, accelerator.mixed_precision, total)
        PartialState().destroy_process_group()
        assert "accelerate" not in sys.modules and not torch.distributed.is_initialized()
    Accelerator(cpu=True).end_training()

notebook_launcher(main, ("hello",), 2, "bf16")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).count("hello bf16 2") == 2


@on(2)
def test_main_process_may_save_alone_and_arrays_gather_by_sample(tmp_path):
    accelerator = Accelerator(cpu=on_cpu())
    model, loader = accelerator.prepare(mlp(), DataLoader(range(7), 2))
    assert [n for batch in loader for n in accelerator.gather_for_metrics(batch.cpu().numpy())] == list(
        range(7)
    )
    if accelerator.is_main_process:
        accelerator.save_state(tmp_path)
    model.module[0].weight.data.zero_()
    accelerator.load_state(tmp_path)
    assert_close(snapshot(model.module), snapshot(mlp()), 0)
