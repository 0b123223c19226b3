"""A least-recently-used cache with a limit on the total size of its entries."""

from collections import OrderedDict


class SizedCache[K, V]:
    def __init__(self, max_size: int) -> None:
        self._free_size = self._max_size = max_size
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def get(self, key: K) -> V | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: K, value: V, size: int) -> None:
        """Store `value`, unless `size` alone exceeds the limit."""
        if previous := self._entries.pop(key, None):
            self._free_size += previous[1]
        if size > self._max_size:
            return
        self._entries[key] = value, size
        self._free_size -= size
        while self._free_size < 0:
            self._free_size += self._entries.popitem(last=False)[1][1]
