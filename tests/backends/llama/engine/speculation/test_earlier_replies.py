from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.llama.engine.speculation.ngram import EarlierReplies, HitRates, NgramLookup
from backends.llama.engine.speculation.reply_index import ReplyIndex
from backends.llama.tokens import pack
from tests.support.direct import NO_SHORTCUTS

PROMPT = list(range(300, 320))
# The penalty keeps a reply from repeating itself, so that any draft of it must come from another reply.
NEW_TOKENS = {"max_tokens": 64, "ignore_eos": True, "presence_penalty": 100}


def lookup(index, tokens, scope=""):
    return NgramLookup(pack(tokens), HitRates(), EarlierReplies(partial(index.text, scope), HitRates()))


def draft(index, tokens, scope=""):
    found = lookup(index, tokens, scope)
    return found.propose(count) if (count := len(found.probabilities(8, 0))) else []


def holding(*sequences, **limits):
    index = ReplyIndex(**limits)
    for tokens in sequences:
        index.add("", pack(tokens), 1)
    return index


def test_a_draft_ends_with_its_reply():
    index = holding(range(8), range(10, 18))
    assert draft(index, range(6)) == [6, 7]
    assert draft(index, range(8)) == []


def test_the_sequence_s_own_match_wins_unless_a_reply_s_is_longer():
    index = holding([*range(7), 50])
    assert draft(index, [*range(1, 7), 60, 9, *range(1, 7)])[0] == 60
    assert draft(index, [*range(1, 7), 60, 0, *range(1, 7)])[0] == 50


def test_only_the_end_of_a_prompt_is_kept():
    index = ReplyIndex()
    index.add("", pack([*range(100), 200, 201]), 100)
    assert draft(index, range(94, 100)) == [200, 201]
    assert draft(index, range(10, 30)) == []


def test_a_prompt_may_end_in_a_picture():
    index = ReplyIndex()
    index.add("", pack([1, -5, -6, *range(8)]), 3)
    assert draft(index, [-7, -8, *range(6)]) == [6, 7]


def test_a_repeated_reply_takes_room_once():
    index = holding(range(7), *[range(10, 17)] * 50, tokens_per_key=20)
    assert draft(index, range(6)) == [6]


def test_the_oldest_replies_go_first():
    index = holding(*(range(start, start + 9) for start in (0, 10, 20)), tokens_per_key=20)
    assert [bool(draft(index, range(start, start + 6))) for start in (0, 10, 20)] == [False, True, True]


def test_a_match_outlives_the_eviction_of_its_reply():
    index = holding(range(9), tokens_per_key=10)
    running = lookup(index, range(6))
    index.add("", pack(range(100, 120)), 1)
    running.push(6, learn=True)
    assert running.propose(2) == [7, 8]


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 150)), max_size=30))
def test_other_keys_never_take_a_key_s_share(traffic):
    index = ReplyIndex(tokens_per_key=60, tokens_in_all=90)
    index.add("quiet", pack(range(1000, 1009)), 1)
    for number, (key, length) in enumerate(traffic):
        index.add(str(key), pack(range(number, number + length)), 1)
        sizes = [len(index.text(scope)) for scope in ("quiet", *"01234567")]
        assert max(sizes) <= 60 and sum(sizes) <= 90
    assert draft(index, range(1000, 1006), "quiet") == [1006, 1007, 1008]
    assert not any(draft(index, range(1000, 1006), scope) for scope in "01234567")


SHORT = st.lists(st.integers(0, 1), min_size=7, max_size=30)


@given(st.lists(SHORT, max_size=4), SHORT, SHORT)
def test_a_guess_is_always_what_once_followed_the_last_token(earlier, prompt, reply):
    running, tokens = lookup(holding(*earlier), prompt), list(prompt)
    for token in reply:
        running.push(token, learn=True)
        tokens.append(token)
        if count := len(running.probabilities(4, 0)):
            guess = running.propose(count)
            assert len(guess) == count
            assert any((token, guess[0]) in pairwise(each) for each in (tokens, *earlier))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3}])
def test_a_repeated_reply_is_drafted_for_its_own_key_alone(load, free_drafts, sampling):
    model = load()
    first, other, again = (model.ask(PROMPT, scope=key, **NEW_TOKENS, **sampling) for key in "aba")
    assert first.finished.accepted_draft_tokens == other.finished.accepted_draft_tokens == 0
    assert again.finished.accepted_draft_tokens >= 48
    assert first.text == again.text == load(**NO_SHORTCUTS).ask(PROMPT, **NEW_TOKENS, **sampling).text


def test_a_wrong_draft_from_an_earlier_reply_changes_no_token(load, free_drafts):
    model = load()
    banned = model.ask(PROMPT, **NEW_TOKENS).finished.tokens[len(PROMPT) + 20]
    settings = NEW_TOKENS | {"logit_bias": {banned: -100}}
    drafted = model.ask(PROMPT, **settings)
    assert 0 < drafted.finished.accepted_draft_tokens < drafted.finished.drafted_tokens
    assert drafted.text == load(**NO_SHORTCUTS).ask(PROMPT, **settings).text


def test_a_model_without_a_prefix_cache_keeps_no_replies(load, free_drafts):
    model = load(prefix_cache=False)
    assert [model.ask(PROMPT, **NEW_TOKENS).finished.accepted_draft_tokens for _ in range(2)] == [0, 0]
