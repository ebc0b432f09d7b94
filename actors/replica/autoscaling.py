"""Serve's autoscaling policy for decoders.

Requests reach them without passing through Serve, so each reports its own count. Serve adds the
bounds and delays.
"""

import math
from typing import Any

LOAD_METRIC = "requests"


def replicas_for_load(context: Any) -> tuple[int, dict[str, Any]]:
    loads = (context.aggregated_metrics or {}).get(LOAD_METRIC)
    if not loads:
        return context.target_num_replicas, {}
    return math.ceil(sum(loads.values()) / context.config.target_ongoing_requests), {}
