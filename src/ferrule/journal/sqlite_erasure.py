"""Erase the copies of deleted rows that `PRAGMA secure_delete` misses.

When SQLite rebalances a b-tree, the old bytes of a moved row can remain in the page's unallocated
region, and outlive the row. `VACUUM` removes them, but it rewrites the whole file and needs twice
its size in free space. See https://www.sqlite.org/fileformat.html#b_tree_pages for the layout.
"""

import mmap
import struct

MAX_PAGE_COUNT = 2**25 - 1
"""Up to this count, no overflow or freelist trunk page starts with a b-tree page's type byte."""

_HEADER_SIZE_BY_PAGE_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
_PAGE_HEADER = struct.Struct(">B2xHH")


def zero_unallocated_regions(path: str, page_size: int) -> None:
    """Requires SQLite's write lock, an empty log and `auto_vacuum` off. It changes no live byte."""
    zeros = bytes(page_size)
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        for offset in range(page_size, len(data), page_size):  # The first page is the schema.
            page_type, cell_count, content_offset = _PAGE_HEADER.unpack_from(data, offset)
            if header_size := _HEADER_SIZE_BY_PAGE_TYPE.get(page_type):
                start = offset + header_size + 2 * cell_count
                end = offset + min(content_offset or 65536, page_size)
                if start < end and not zeros.startswith(data[start:end]):
                    data[start:end] = zeros[: end - start]
        data.flush()
