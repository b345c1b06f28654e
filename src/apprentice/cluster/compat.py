"""What is used of Ray that it does not promise to keep."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def keeping_to_this_machine() -> Iterator[None]:
    # Even with the dashboard and usage reports off, the API server's process asks three clouds'
    # metadata services where it runs. Nothing here needs it, and no setting leaves it out.
    with (
        patch("ray._private.node.Node.start_api_server"),
        # Ray reads this from the environment only as it is imported, which is earlier.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield
