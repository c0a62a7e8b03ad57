"""The load under vLLM's names, by which TRL's asynchronous trainers pace their requests."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric


def vllm_gauges(state: dict[str, Any]) -> Iterator[Metric]:
    """TRL's patterns match only a line that has labels."""
    size = state["max_total_num_tokens"]
    engine, usage = {"engine": "0"}, state["num_used_tokens"] / max(size, 1)
    for name, meaning, labels, value in [
        ("num_requests_running", "Samples that hold KV", engine, state["num_running_reqs"]),
        ("num_requests_waiting", "Samples that wait for KV", engine, state["num_waiting_reqs"]),
        ("kv_cache_usage_perc", "The share of the KV pool that they hold", engine, usage),
        ("cache_config_info", "The KV pool's size", {"kv_cache_size_tokens": str(size)}, 1),
    ]:
        gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=[*labels])
        gauge.add_metric([*labels.values()], value)
        yield gauge
