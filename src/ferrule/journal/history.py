"""Store `RunStarted.history` in linear space.

With `history=result.messages`, each run repeats the messages of the run before it. A history is
therefore a chain of segments: a row holds the messages that follow its `parent`, and is keyed by
the hash of the whole message list up to its end. Runs with a common prefix share its rows.
"""

from hashlib import sha256
from itertools import batched
from zlib import crc32

from ferrule.journal.codec import decode_messages, encode_message
from ferrule.journal.connection import SQLConnection, Statement
from ferrule.messages import Message

_LOOKUP_BATCH_SIZE = 32


def prepare_history(
    connection: SQLConnection, messages: list[Message]
) -> tuple[str, list[Statement]]:
    """Return the hash of `messages`, and the statements that store those not yet stored."""
    encoded = [encode_message(message) for message in messages]
    digest, hashes = sha256(), []
    for data in encoded:
        digest.update(data)
        hashes.append(digest.hexdigest()[:32])
    stored_count = _count_stored_messages(connection, hashes)
    if stored_count == len(messages):
        return hashes[-1], []
    segment = b"[%b]" % b",".join(encoded[stored_count:])
    decode_messages(segment)  # A resume must be able to read it.
    parent = hashes[stored_count - 1] if stored_count else None
    insert = "INSERT INTO histories VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
    return hashes[-1], [(insert, (hashes[-1], parent, segment.decode(), crc32(segment)))]


def _count_stored_messages(connection: SQLConnection, hashes: list[str]) -> int:
    """Return the length of the longest stored prefix, given the hash of every prefix."""
    for batch in batched(reversed(hashes), _LOOKUP_BATCH_SIZE, strict=False):
        query = f"SELECT hash FROM histories WHERE hash IN ({', '.join('?' * len(batch))})"
        if stored := {row[0] for row in connection.execute(query, batch)}:
            return hashes.index(next(filter(stored.__contains__, batch))) + 1
    return 0


class HistoryLoader:
    """Loads the histories of the runs that `selection` selects, reading each segment once."""

    def __init__(self, connection: SQLConnection, selection: Statement) -> None:
        sql, parameters = selection
        query = f"""
            WITH RECURSIVE chain (hash) AS (
                SELECT history FROM ({sql}) AS selected
                UNION SELECT parent FROM histories JOIN chain USING (hash)
            )
            SELECT hash, parent, messages, crc32 FROM chain JOIN histories USING (hash)"""
        self._segments = {
            history_hash: (parent, decode_messages(text))
            for history_hash, parent, text, checksum in connection.execute(query, parameters)
            if crc32(text.encode()) == checksum
        }
        self._histories: dict[str | None, list[Message]] = {None: []}

    def get_history(self, history_hash: str) -> list[Message] | None:
        """Return the messages, or None if a segment is missing or corrupt."""
        segments: list[list[Message]] = []
        current = history_hash
        while current not in self._histories:
            if current not in self._segments or len(segments) > len(self._segments):
                return None
            current, messages = self._segments[current]
            segments.append(messages)
        history = self._histories[current] + [m for part in reversed(segments) for m in part]
        self._histories[history_hash] = history
        return history


def delete_unused_segments(connection: SQLConnection, history_hash: str | None) -> None:
    """Delete the segment `history_hash` and its ancestors, up to the first that is in use."""
    statement = """
        DELETE FROM histories WHERE hash = ?
            AND NOT EXISTS (SELECT 1 FROM runs WHERE history = ?)
            AND NOT EXISTS (SELECT 1 FROM histories WHERE parent = ?)
        RETURNING parent"""
    while history_hash and (rows := connection.execute(statement, [history_hash] * 3)):
        history_hash = rows[0][0]
