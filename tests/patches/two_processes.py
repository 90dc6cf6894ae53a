"""Run by `torchrun` in two processes. Each check makes the same calls on the device and on the CPU, and compares."""

import copy
import sys

import torch
import torch.distributed as dist
from support import rand
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from autoshim.backends import discovery


def collectives(device):
    rank = dist.get_rank()

    def mine(*shape, dtype=torch.float32):
        return rand(*shape, dtype=dtype, seed=rank).to(device)

    summed, narrow, largest, shared, whole = (
        mine(3),
        mine(3, dtype=torch.bfloat16),
        mine(3, dtype=torch.int64),
        mine(2),
        mine(4, 3),
    )
    if device == "cpu":
        dist.all_reduce(summed.div_(2))
    else:
        dist.all_reduce(summed, dist.ReduceOp.AVG)
    dist.all_reduce(narrow)
    dist.all_reduce(whole[1:3])
    future = dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True).get_future()
    dist.broadcast(shared, 1)
    pieces, rows, share, exchanged, received = [mine(2), mine(2)], mine(2, 2), mine(2), mine(4), mine(2)
    dist.all_gather(pieces, mine(2))
    dist.all_gather(list(rows.unbind()), mine(2))
    dist.scatter(share, [mine(2) + 1, mine(2) + 2] if rank == 0 else None)
    dist.all_to_all_single(exchanged, mine(4))
    gathered, reduced = [mine(2), mine(2)] if rank == 0 else None, mine(2)
    dist.gather(mine(2), gathered)
    dist.reduce(reduced, 0)
    # Both receive first, so each would wait for ever if the calls blocked.
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, mine(2), 1 - rank)]
    ):
        work.wait()
    dist.barrier()
    at_root = (gathered, reduced) if rank == 0 else ()
    return summed, narrow, whole, future.wait(), shared, pieces, rows, share, exchanged, received, at_root


class Net(nn.Module):
    def __init__(self, skips=False, recomputes=False):
        super().__init__()
        self.first, self.norm, self.extra, self.last = (
            nn.Linear(4, 4, bias=False),
            nn.BatchNorm1d(4),
            nn.Linear(4, 4),
            nn.Linear(4, 2),
        )
        self.skips, self.recomputes = skips, recomputes

    def forward(self, x):
        x = self.norm(self.first(x)).tanh()
        if not self.skips:
            x = self.extra(x)
        return checkpoint(self.last, x, use_reentrant=True) if self.recomputes else self.last(x)


def train(device, net, hook=None, **options):
    """Each process starts from weights of its own, and accumulates two batches for each step."""
    model = DistributedDataParallel(copy.deepcopy(net).to(device), **options)
    if hook is not None:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        optimizer.zero_grad()
        x, y = rand(2, 5, 4, seed=2 * step + dist.get_rank()).unbind()
        if not options.get("static_graph"):
            with model.no_sync():
                model(x.to(device)).square().mean().backward()
        model(y.to(device)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def uneven(device, net):
    model = DistributedDataParallel(copy.deepcopy(net).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for step in range(2 + dist.get_rank()):
            optimizer.zero_grad()
            model(rand(5, 4, seed=step).to(device)).square().mean().backward()
            optimizer.step()
    return model.state_dict()


def synchronized_norm(device):
    """On the CPU, which has no SyncBatchNorm, one process normalizes both batches."""
    norm, whole = nn.BatchNorm1d(3), (rand(5, 3, 4) * 3 + 100).to(device).requires_grad_()
    mine = slice(2) if dist.get_rank() == 0 else slice(2, 5)
    cotangent = rand(5, 3, 4, seed=1).to(device)
    if device == "cpu":
        result = norm(whole)
        result.backward(cotangent)
        result = result[mine]
    else:
        norm = nn.SyncBatchNorm.convert_sync_batchnorm(norm).to(device)
        result = norm(whole[mine])
        result.backward(cotangent[mine])
        dist.all_reduce(norm.weight.grad)
    return result, whole.grad[mine], norm.weight.grad, norm.state_dict()


def main():
    device = discovery.load().device()
    dist.init_process_group()
    torch.manual_seed(dist.get_rank())

    def check(function, *args, tolerance=1e-5, **options):
        got, want = function(device, *args, **options), function("cpu", *args, **options)
        torch.testing.assert_close(got, want, check_device=False, atol=tolerance, rtol=tolerance)

    check(collectives)
    check(train, Net())
    check(train, Net(recomputes=True), gradient_as_bucket_view=True)
    check(train, Net(skips=dist.get_rank() == 0), find_unused_parameters=True)
    check(train, Net(skips=True, recomputes=True), static_graph=True)
    check(train, Net(), fp16_compress_hook, tolerance=1e-3)
    check(uneven, Net())
    check(synchronized_norm, tolerance=1e-4)
    dist.destroy_process_group()
    sys.stdout.write("same\n")


if __name__ == "__main__":
    main()
