"""Kill a process at random moments while it saves with keep=1, and check that a whole checkpoint loads.

python -m tests.scripts.kill_while_saving --kills 100 [--background] [--folder URL]
"""

import argparse
import multiprocessing
import random
import tempfile
import time
import warnings

import torch

import abreast
from abreast.checkpoint.storage import find_folder


def prepared():
    """After k updates, every weight is k, and so is every sum of squares: a mixture would show."""
    run, model = abreast.Run(device="cpu"), torch.nn.ParameterList(torch.zeros(50_000) for _ in range(8))
    return run, *run.prepare(model, torch.optim.Adagrad(model.parameters()))


def save_for_ever(folder, saved, background):
    """`saved` is the last step whose checkpoint is known to be whole."""
    run, model, optimizer = prepared()
    run.load(folder, missing_ok=True)
    first = run.step + 1
    while True:
        run.backward(sum(parameter.sum() for parameter in model))
        optimizer.step()
        optimizer.zero_grad()
        for parameter in model:
            parameter.data.fill_(run.step)
        run.save(folder, keep=1, wait=not background)
        if run.step - background >= first:
            saved.value = run.step - background


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--background", action="store_true", help="save with wait=False")
    parser.add_argument("--folder", help="a URL; by default it saves in a temporary folder")
    args = parser.parse_args()
    kills, dice, interrupted = args.kills, random.Random(0), 0
    warnings.filterwarnings("error", "skipping")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["abreast", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or scratch
        for _ in range(kills):
            saved = context.RawValue("q", 0)
            process = context.Process(target=save_for_ever, args=(folder, saved, args.background))
            process.start()
            while not saved.value and process.is_alive():
                time.sleep(0.001)
            time.sleep(dice.uniform(0, 0.5 if args.folder else 0.1))
            assert process.is_alive()
            process.kill()
            process.join()
            interrupted += len(list(find_folder(folder).iterdir())) > 1
            run, model, optimizer = prepared()
            assert run.load(folder) and run.step >= saved.value
            for parameter in model:
                assert (parameter == run.step).all() and (optimizer.state[parameter]["sum"] == run.step).all()
    print(f"{kills} kills, {interrupted} of which left a save half done; nothing was lost")


if __name__ == "__main__":
    main()
