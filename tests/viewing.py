"""The viewer, inside the test's process."""

from contextlib import closing, contextmanager

from apprentice.server.hosting import Server
from apprentice.viewer.routes import viewer


@contextmanager
def viewing(*runs):
    with closing(Server()) as server:
        server.start(viewer(runs))
        yield server.url
