"""A blocking save to an S3 server on loopback, beside `torch.distributed.checkpoint` over fsspec.

PYTHONPATH=. abreast launch --cpu -n 2 benchmarks/bucket.py

It starts SeaweedFS if `weed` is on the PATH, and otherwise moto. Each save also deletes the one before.
"""

import argparse
import collections
import contextlib
import shutil
import statistics

import torch.distributed.checkpoint as dcp
from checkpoint import BLOCKING, Ours, Saver, measure_round, of_all_workers
from timing import clock, report
from torch import nn
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

import abreast
from tests.support import s3

PEER = "torch.distributed.checkpoint"


class Peer(Saver):
    def __init__(self, run, model, system, url):
        self.run, self.model, self.system, self.url, self.count = run, model, system, url, 0

    def start(self):
        self.count += 1
        writer = FsspecWriter(f"{self.url}/{self.count}", sync_files=False)
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(self.model.state_dict(), storage_writer=writer, planner=planner)
        if self.run.is_main and self.count > 1:
            self.system.rm(f"{self.url}/{self.count - 1}", recursive=True)


def measure(sharded, system, url, args):
    with abreast.Run(shard_parameters=sharded) as run:
        layers = (nn.Linear(1250, 1000, bias=False) for _ in range(args.megabytes // 5))
        model = run.prepare(nn.Sequential(*layers))
        savers = {BLOCKING: Ours(run, f"{url}/ours", True), PEER: Peer(run, model, system, f"{url}/peer")}
        times, memory = collections.defaultdict(list), collections.defaultdict(list)
        for number in range(args.rounds):
            for name in sorted(savers, reverse=number % 2 == 1):
                figures = measure_round(savers[name])
                times[name].append(figures["complete"])
                memory[name].append(figures["memory"])
    title = f"{args.megabytes} MB, {'sharded' if sharded else 'plain'}"
    report(title, times, PEER, added_peak_MB=lambda name: f"{statistics.median(memory[name]):.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with abreast.Run() as run, contextlib.ExitStack() as stack:
        place = None
        if run.is_main:
            endpoint = stack.enter_context(s3.seaweedfs("weed") if shutil.which("weed") else s3.moto())
            place = endpoint, s3.new_bucket(endpoint)
        endpoint, bucket = of_all_workers(place)[0]
        with s3.client(endpoint) as system:
            for sharded in (False, True):
                measure(sharded, system, f"{bucket}/{sharded}", args)
        clock()


if __name__ == "__main__":
    main()
