"""Finished responses, kept in memory for `previous_response_id`."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Final

from gateway.errors import YardError

MAX_RESPONSES: Final = 1000
MAX_BYTES: Final = 32 * 1024**2


@dataclass(frozen=True, slots=True)
class Stored:
    response_json: bytes
    # A serialized `pb.Chat`: every turn so far, without the instructions.
    conversation: bytes
    # As JSON, the items of those turns that brought tools.
    tool_items: bytes = b""
    # What notes have replaced in those turns.
    ignored: tuple[str, ...] = ()

    @property
    def size_bytes(self) -> int:
        return (
            len(self.response_json)
            + len(self.conversation)
            + len(self.tool_items)
            + sum(map(len, self.ignored))
        )


class ResponseStore:
    """A caller sees only what was stored under its own scope. The least recently used is evicted."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._entries: OrderedDict[tuple[str, str], Stored] = OrderedDict()
        self._size_bytes = 0

    def put(self, scope: str, response_id: str, stored: Stored) -> bool:
        """Return False, and store nothing, if the response is larger than the whole store."""
        if stored.size_bytes > self._max_bytes:
            return False
        self._entries[scope, response_id] = stored
        self._size_bytes += stored.size_bytes
        while len(self._entries) > self._max_responses or self._size_bytes > self._max_bytes:
            self._size_bytes -= self._entries.popitem(last=False)[1].size_bytes
        return True

    def get(self, scope: str, response_id: str, param: str | None = None) -> Stored:
        if (scope, response_id) not in self._entries:
            raise YardError(
                "not_found",
                f"No response {response_id[:80]!r} is stored; the server keeps the {self._max_responses} "
                f"last used, within {self._max_bytes // 1024**2} MiB, until it restarts",
                "Send the whole conversation as input",
                param=param,
            )
        self._entries.move_to_end((scope, response_id))
        return self._entries[scope, response_id]

    def delete(self, scope: str, response_id: str) -> None:
        self._size_bytes -= self.get(scope, response_id).size_bytes
        del self._entries[scope, response_id]
