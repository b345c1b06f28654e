"""All that speaks HTTP: the endpoint for training, the served agent, its inbox, and the viewer."""

from apprentice.server.deployed import final_answer
from apprentice.server.endpoint import Endpoint, over_http

__all__ = ["Endpoint", "final_answer", "over_http"]
