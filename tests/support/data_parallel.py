"""One of two processes that train a compiled model together on loopback, and compare it with one process in eager."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusewright.backend.records import records_of


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.SiLU()) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


def train(model, weights, batches, without_sync):
    optimizer = torch.optim.SGD(weights, 0.01, momentum=0.9)
    for first, second in batches:
        with without_sync():
            model(first).square().mean().backward()
        model(second).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def main(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    alone = Network()
    first, second, batches = copy.deepcopy(alone), copy.deepcopy(alone), torch.randn(4, 2, 16, 512)
    train(alone, alone.parameters(), batches, torch.enable_grad)
    # Small buckets make Dynamo split the graph, so that gradients are sent while others are computed.
    split = torch.compile(DistributedDataParallel(first, bucket_cap_mb=1), backend="fusewright")
    inside = DistributedDataParallel(torch.compile(second, backend="fusewright"))
    for model in (split, inside):
        train(model, model.parameters(), batches.chunk(2, 2)[rank], model.no_sync)
        torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))
        records = records_of(model)
        assert records and all(record.backward and record.checks and not record.fallbacks for record in records)
    assert len(records_of(split)) > 1
    dist.destroy_process_group()
    print("agreed")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
