"""An episode's prompts, with what they have in common held, and hashed, once."""

from array import array
from hashlib import blake2b

from apprentice.episode import SharedIds, shared_length


class Prompts:
    """Ids join the shared list once two prompts in a row have them.

    So the list goes on growing where a template rewrites the end of the prompt before.
    """

    def __init__(self) -> None:
        self._last, self._ids = SharedIds([], 0, []), list[int]()
        self._hashed, self._hash = SharedIds([], 0, []), blake2b(digest_size=12)

    def add(self, ids: list[int]) -> SharedIds:
        """The list must not be changed afterwards."""
        if ids != self._ids:
            shared, kept, own = self._last
            if ids[:kept] == shared:
                shared += own[: shared_length(own, ids[kept:])]
            else:
                shared = ids[: shared_length(shared, ids)]
            self._last, self._ids = SharedIds(shared, len(shared), ids[len(shared) :]), ids
        return self._last

    def digest(self, ids: list[int]) -> str:
        """Equal for equal ids, whatever came before them."""
        shared, kept, own = prompt = self.add(ids)
        if shared is not self._hashed.shared:
            self._hashed, self._hash = SharedIds(shared, 0, []), blake2b(digest_size=12)
        self._hash.update(array("q", shared[self._hashed.kept : kept]))
        self._hashed, whole = prompt, self._hash.copy()
        whole.update(array("q", own))
        return whole.hexdigest()
