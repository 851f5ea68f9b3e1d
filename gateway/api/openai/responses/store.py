"""Finished responses, kept in memory for `previous_response_id`."""

from collections import Counter, OrderedDict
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
    # The response's items without their logprobs, which would take long to parse.
    output_json: bytes = b""

    @property
    def size_bytes(self) -> int:
        return (
            len(self.response_json)
            + len(self.conversation)
            + len(self.tool_items)
            + len(self.output_json)
            + sum(map(len, self.ignored))
        )


class ResponseStore:
    """A caller sees only its own scope. The scope that holds the most loses its least recently used."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses, self._max_bytes = max_responses, max_bytes
        self._entries: OrderedDict[tuple[str, str], Stored] = OrderedDict()
        self._sizes_bytes = Counter[str]()

    def put(self, scope: str, response_id: str, stored: Stored) -> bool:
        """Return False if the response is not kept: it is larger than the store, or than its key's share."""
        if stored.size_bytes > self._max_bytes:
            return False
        self._entries[scope, response_id] = stored
        self._sizes_bytes[scope] += stored.size_bytes
        while len(self._entries) > self._max_responses:
            self._evict(Counter(owner for owner, _ in self._entries))
        while self._sizes_bytes.total() > self._max_bytes:
            self._evict(self._sizes_bytes)
        return (scope, response_id) in self._entries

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
        self.get(scope, response_id)
        self._sizes_bytes -= Counter({scope: self._entries.pop((scope, response_id)).size_bytes})

    def _evict(self, held: Counter[str]) -> None:
        self.delete(*max(self._entries, key=lambda entry: held[entry[0]]))
