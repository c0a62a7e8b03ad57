"""Puts all replicas into a trainer's group for weight updates."""

from typing import Any

from msgspec.structs import replace

from sidecar.errors import WeightUpdateError
from sidecar.protocol.weights import DestroyWeightsUpdateGroup, InitWeightsUpdateGroup
from sidecar.router.fleet import Fleet


async def join_group(fleet: Fleet, call: InitWeightsUpdateGroup) -> Any:
    """The replicas take the ranks from `rank_offset` on, in the order of their URLs."""
    await fleet.refresh()
    for each in fleet.replicas:
        if each.failure:
            raise WeightUpdateError(f"the replica at {each.http.url} cannot join: {each.failure}")
    first, world_size = call.rank_offset, call.world_size
    sizes = [each.status.tp_size for each in fleet.replicas]
    if not (
        isinstance(first, int)
        and isinstance(world_size, int)
        and 1 <= first <= world_size - sum(sizes)
    ):
        raise WeightUpdateError(
            f"the replicas take {sum(sizes)} ranks, so rank_offset must be from 1 to "
            f"world_size - {sum(sizes)}"
        )
    outcomes = await fleet.on_each(
        fleet.replicas,
        lambda each: each.http.call(replace(call, rank_offset=first + sum(sizes[: each.index]))),
    )
    if failed := [each for each in outcomes.values() if isinstance(each, Exception)]:
        await fleet.on_each(
            (each for each in outcomes if outcomes[each] not in failed),
            lambda each: each.http.call(DestroyWeightsUpdateGroup(call.group_name)),
        )
        raise failed[0]
    return outcomes[fleet.replicas[0]]
