import pytest

from backends.protocol import worker_pb2 as pb
from gateway.fleet import affinity
from gateway.fleet.affinity import Candidate, PrefixIndex, choose, hash_blocks


def block_hashes(*texts, scope=""):
    messages = [pb.Message(role="user", parts=[pb.Part(text=text)]) for text in texts]
    return hash_blocks(pb.Request(cache_scope=scope, generate=pb.Generate(chat=pb.Chat(messages=messages))))


def test_a_next_turn_matches_the_whole_of_the_last():
    seen, opening = PrefixIndex(), "word " * 100
    seen.add(first := block_hashes(opening))
    assert seen.match(block_hashes(opening, "An answer.", "Go on.")) == len(first) == 4
    assert seen.match(block_hashes(opening[:300] + "other")) == 2
    assert seen.match(block_hashes("x" + opening)) == 0
    assert seen.match(block_hashes(opening, scope="another key")) == 0


def test_old_prefixes_are_forgotten_from_their_ends(monkeypatch):
    monkeypatch.setattr(affinity, "REMEMBERED_BLOCKS", 5)
    seen = PrefixIndex()
    seen.add(old := block_hashes(*"abcd"))
    seen.add(new := block_hashes(*"xyz"))
    assert (seen.match(old), seen.match(new)) == (2, 3)


@pytest.mark.parametrize(
    ("holder_blocks", "holder_active", "goes_to_holder"),
    [(20, 0, True), (20, 4, True), (20, 5, False), (1, 1, True), (1, 2, False), (0, 1, False)],
)
def test_the_holder_of_the_prefix_wins_unless_it_is_much_busier(holder_blocks, holder_active, goes_to_holder):
    idle, holder = Candidate(0, 0, last_used_at=0), Candidate(holder_blocks, holder_active, last_used_at=1)
    assert choose([idle, holder]) == goes_to_holder
