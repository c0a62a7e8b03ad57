"""The schedulers of data-parallel attention, without a device."""

from sidecar.scheduler.attention_groups import GroupSchedulers
from sidecar.scheduler.scheduler import SchedulerConfig
from tests.scheduler.simulation import Simulation


def test_groups_share_the_request_slots_evenly():
    schedulers = GroupSchedulers(SchedulerConfig(500, 16, 160, 32, True), 4, None)
    requests = [Simulation().request([first, 1, 1], 3 + first % 7) for first in range(200)]
    schedulers.add(requests)
    shares = []
    while schedulers.waiting:
        for request in schedulers.schedule(can_preempt=True).samplers:
            if reason := request.append(1, 0.0, "0"):
                schedulers.finish(request, reason)
        shares.append([len(each.running) for each in schedulers.groups])
    assert max(map(max, shares[: len(shares) // 2])) <= 8
