"""The viewer, inside the test's process."""

from contextlib import closing, contextmanager

from apprentice.server.hosting import Server
from apprentice.server.viewer import viewer


@contextmanager
def viewing(*runs):
    with closing(Server()) as server:
        server.start(viewer(runs))
        yield server.url
