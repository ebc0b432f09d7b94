"""The HTTP API: OpenAI's routes and ours, over any `Backend`. It doesn't import Ray."""

from affix.cluster.api.app import create_app
from affix.cluster.api.service import ApiOptions

__all__ = ["ApiOptions", "create_app"]
