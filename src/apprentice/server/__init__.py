"""The endpoint for training, and the protocols and hosting that all our servers share."""

from apprentice.server.endpoint import Endpoint, over_http
from apprentice.server.named_answer import final_answer

__all__ = ["Endpoint", "final_answer", "over_http"]
