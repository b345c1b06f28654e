"""The endpoint for training, and the protocols and hosting that all our servers share."""

from apprentice.server.endpoint import Endpoint, final_answer, over_http

__all__ = ["Endpoint", "final_answer", "over_http"]
