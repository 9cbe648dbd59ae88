"""Collectives with exact answers: NCCL on GPUs, and the same code with gloo on the CPU."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any

from probekit import Skip, expect_equal, expect_world, local_device, main, need

_LENGTH = 2**18


def join() -> tuple[Any, Any]:
    dist, device = need("torch.distributed"), local_device()
    if device.type == "cpu" and not os.environ.get("ENVKIT_ALLOW_GLOO"):
        raise Skip("this torch cannot use a GPU")
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=90))
    expect_world(dist.get_world_size())
    return dist, device


def contribution(rank: int, length: int = _LENGTH) -> Any:
    """Small whole numbers that differ by rank and place, so that sums are exact in float32."""
    return ((need("torch").arange(length) * (rank + 1)) % 251 + rank % 97).float()


def total(world: int, length: int = _LENGTH) -> Any:
    return sum(contribution(rank, length) for rank in range(world))


def check_all_reduce() -> str:
    dist, device = join()
    values = contribution(dist.get_rank()).to(device)
    dist.all_reduce(values)
    expect_equal("all-reduce", values, total(dist.get_world_size()))
    world = dist.get_world_size()
    return f"{dist.get_backend()} over {world} rank{'s' * (world > 1)}"


def check_all_gather() -> str:
    dist, device = join()
    mine = contribution(dist.get_rank()).to(device)
    parts = [mine.new_zeros(_LENGTH) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)
    for rank, part in enumerate(parts):
        expect_equal(f"all-gather, the part of rank {rank},", part, contribution(rank))
    return ""


def check_reduce_scatter() -> str:
    dist, device = join()
    rank, world = dist.get_rank(), dist.get_world_size()
    length = _LENGTH // world * world
    parts = list(contribution(rank, length).to(device).chunk(world))
    mine = parts[0].new_zeros(length // world)
    dist.reduce_scatter(mine, parts)
    expect_equal("reduce-scatter", mine, total(world, length).chunk(world)[rank])
    return ""


def leave() -> None:
    try:
        dist = need("torch.distributed")
    except Skip:
        return
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(
        {
            "nccl.all_reduce": check_all_reduce,
            "nccl.all_gather": check_all_gather,
            "nccl.reduce_scatter": check_reduce_scatter,
        }
    )
    leave()
