"""All that speaks HTTP: the endpoint for training, the served agent, its inbox, and the viewer."""

from apprentice.server.endpoint import Endpoint, over_http
from apprentice.serving.deployed import final_answer

__all__ = ["Endpoint", "final_answer", "over_http"]
