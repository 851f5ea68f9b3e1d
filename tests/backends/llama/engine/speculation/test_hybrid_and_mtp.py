"""Speculation on a hybrid model, and with an MTP head, changes no token and no log probability."""

import numpy as np
import pytest

from backends.errors import WorkerError
from backends.llama.costs import StepCosts
from backends.llama.engine.speculation.mtp_head import MtpHead
from backends.llama.engine.speculation.ngram import NgramLookup
from backends.llama.native.context import Context, Shape
from backends.llama.native.model import Model
from backends.llama.native.mtp import HeadContext
from tests.support.direct import NO_SHORTCUTS
from tests.support.miniatures import make_predictable, write_miniature

PROMPT = "the red apple"
LONG = [300 + n * n % 61 for n in range(150)]
GREEDY = {"max_tokens": 60, "logprobs": 0, "ignore_eos": True}
HEAD = {"options": {"spec_type": "draft-mtp"}}
# Three tokens in a changing order, so that n-gram drafts are often right and often wrong.
REPETITIVE = GREEDY | {"logit_bias": {300: 30, 301: 30, 302: 30}, "frequency_penalty": 0.3}
FORM = {
    "type": "object",
    "properties": {"colour": {"type": "string", "maxLength": 30}, "mark": {"const": "ok"}},
    "required": ["colour", "mark"],
    "additionalProperties": False,
}

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("free_drafts")]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_miniature(tmp_path_factory.mktemp("hybrid") / "hybrid.gguf", "hybrid")


@pytest.fixture(scope="module", params=["mtp", "dense_mtp"])
def mtp(tmp_path_factory, request):
    return make_predictable(write_miniature(tmp_path_factory.mktemp("mtp") / "mtp.gguf", request.param))


@pytest.fixture
def head_drafts(monkeypatch):
    """For each step in which the head drafted, the tokens and the draft of each sequence."""
    steps, propose = [], MtpHead.propose

    def record(head, sequences, count):
        drafts = propose(head, sequences, count)
        steps.append([(list(each.tokens), draft) for each, draft in zip(sequences, drafts, strict=True)])
        return drafts

    monkeypatch.setattr(MtpHead, "propose", record)
    return steps


@pytest.fixture
def no_ngrams(monkeypatch):
    """A miniature soon repeats itself, and n-gram lookup would then make all the drafts."""
    monkeypatch.setattr(NgramLookup, "probabilities", lambda *_: [])


def assert_partly_accepted(*results):
    accepted = sum(result.finished.accepted_draft_tokens for result in results)
    assert 0 < accepted < sum(result.finished.drafted_tokens for result in results)


def assert_all_same(results, expected):
    for result, other in zip(results, expected, strict=True):
        result.assert_same_as(other, tolerance=0.02)


@pytest.mark.parametrize(
    "settings", [{"speculation": True}, {"n_draft": 1}, {"n_draft": 31}, {"parallel": 1}]
)
def test_ngram_drafts_on_a_hybrid_change_no_token(load, hybrid, settings):
    drafted = load(hybrid, **settings).ask(PROMPT, **REPETITIVE)
    assert_partly_accepted(drafted)
    assert_all_same([drafted], [load(hybrid, **NO_SHORTCUTS).ask(PROMPT, **REPETITIVE)])


def test_a_hybrid_with_four_streams_takes_no_snapshots_unless_asked(load, hybrid):
    assert load(hybrid, parallel=4).ask(PROMPT, **REPETITIVE).finished.drafted_tokens == 0


def test_several_streams_of_a_hybrid_draft_together(load, hybrid):
    prompts = [PROMPT, LONG, LONG[:40], "a green pear"]
    drafted = load(hybrid, speculation=True).together(prompts, **REPETITIVE)
    assert_partly_accepted(*drafted)
    plain = load(hybrid, **NO_SHORTCUTS)
    assert_all_same(drafted, [plain.ask(prompt, **REPETITIVE) for prompt in prompts])


def test_a_hybrid_drafts_for_a_hybrid(load, hybrid, tmp_path):
    plain = load(hybrid, **NO_SHORTCUTS).ask(PROMPT, **GREEDY)
    other = write_miniature(tmp_path / "other.gguf", "hybrid", seed=1)
    right, wrong = (load(hybrid, draft_model=str(path)).ask(PROMPT, **GREEDY) for path in (hybrid, other))
    assert_all_same([right, wrong], [plain, plain])
    assert right.finished.accepted_draft_tokens == right.finished.drafted_tokens > 40
    assert wrong.finished.accepted_draft_tokens < wrong.finished.drafted_tokens


def test_a_copy_of_a_state_that_was_just_rolled_back_has_no_rejected_token(load, hybrid):
    spec = load(hybrid, speculation=True).spec
    model = Model(str(hybrid), spec)
    context = Context(model, spec, Shape(256, 64, 3, 64))

    def run(slot, tokens, position):
        row = context.add(slot, tokens, position, 1)
        context.decode()
        return context.logits(row).copy()

    expected = run(0, LONG[:11], 0)
    run(1, LONG[:9], 0)
    run(1, [LONG[9], 333, 334], 9)
    context.roll_back(1, 10)
    context.share(1, 2)
    for slot in (2, 1):
        assert run(slot, LONG[10:11], 10) == pytest.approx(expected, abs=0.02)
    context.close()
    model.close()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.5, "seed": 3}])
@pytest.mark.parametrize("settings", [{"parallel": 1}, HEAD])
def test_an_mtp_head_drafts_and_changes_no_token(load, mtp, head_drafts, sampling, settings):
    plain = load(mtp, **NO_SHORTCUTS).ask(PROMPT, **GREEDY, **sampling)
    assert not head_drafts
    drafted = load(mtp, **settings).ask(PROMPT, **GREEDY, **sampling)
    assert_partly_accepted(drafted)
    assert_all_same([drafted], [plain])
    tokens = list(plain.finished.tokens)
    right = [tokens[len(before)] == draft[0] for ((before, draft),) in head_drafts]
    assert 5 < sum(right) < len(right)


@pytest.mark.usefixtures("no_ngrams")
@pytest.mark.parametrize(("family", "drafts"), [("mtp", False), ("dense_mtp", True)])
def test_with_four_streams_only_a_dense_models_head_drafts_unasked(
    load, tmp_path, head_drafts, family, drafts
):
    model = load(write_miniature(tmp_path / "mtp.gguf", family), parallel=4)
    assert model.ask(PROMPT, **GREEDY).finished.completion_tokens == 60
    assert bool(head_drafts) == drafts


def test_the_head_drafts_what_it_would_from_a_cold_start(load, tmp_path, head_drafts, monkeypatch):
    """A random head depends on every hidden state, so this shows that each is paired with the right token."""
    monkeypatch.setattr("backends.llama.engine.speculation.acceptance._RECOVERY", 1)
    path = write_miniature(tmp_path / "mtp.gguf", "mtp")
    served = load(path, **HEAD)
    served.together([LONG, LONG[::-1][:40], PROMPT], max_tokens=12)
    assert max(map(len, head_drafts)) > 1
    model = Model(str(path), served.spec)
    target = Context(model, served.spec, Shape(256, 256, 1, 1))
    head = HeadContext(target, served.spec)

    def cold_draft(tokens, count):
        for context in (target, head):
            context.truncate(0)
        target.add(0, tokens, 0, 1)
        target.decode()
        states = [np.zeros(head.width, np.float32), *head.target_states(0, len(tokens) - 1)]
        known, tokens = len(tokens), tokens[:]
        for position in range(known + count - 1):
            row = head.add_paired(0, [tokens[position]], np.array([states[position]]), position, 1)
            head.decode()
            if position >= known - 1:
                tokens.append(int(head.logits(row).argmax()))
                states.append(head.own_state(row)[0])
        return tokens[known:]

    same = [cold_draft(tokens, len(draft)) == draft for step in head_drafts for tokens, draft in step]
    # Rounding can turn a near tie.
    assert sum(same) >= 0.9 * len(same) > 15
    for part in (head, target, model):
        part.close()


@pytest.mark.usefixtures("no_ngrams")
def test_the_head_goes_on_after_a_hit_in_the_cache_and_after_a_restart(load, mtp, head_drafts, tmp_path):
    saved = {"directory": str(tmp_path), "ram_bytes": 2**24, "disk_bytes": 2**24}
    model, plain, prompt = load(mtp, saved_cache=saved, **HEAD), load(mtp, **NO_SHORTCUTS), LONG
    for turn in range(5):
        if turn == 3:
            model.close()
            model = load(mtp, saved_cache=saved, **HEAD)
        head_drafts.clear()
        result = model.ask(prompt, **GREEDY | {"max_tokens": 30})
        assert_all_same([result], [plain.ask(prompt, **GREEDY | {"max_tokens": 30})])
        assert head_drafts
        assert (result.cached >= len(LONG) - 1) == (turn > 0)
        # The second turn repeats the first, and the others continue it.
        prompt = [*result.finished.tokens, 310, 311] if turn else prompt


@pytest.mark.usefixtures("no_ngrams")
def test_the_head_drafts_for_several_replies_and_through_preemption(load, mtp, head_drafts):
    prompts, settings = [LONG[n : n + 60] for n in range(4)], GREEDY | {"max_tokens": 130}
    model, plain = load(mtp, kv_pool=512, context_size=256, **HEAD), load(mtp, **NO_SHORTCUTS)
    drafted = model.together(prompts, **settings)
    assert model.counter("parked") > 0
    assert max(map(len, head_drafts)) > 1
    assert_partly_accepted(*drafted)
    assert_all_same(drafted, [plain.ask(prompt, **settings) for prompt in prompts])
    both = model.ask(PROMPT, n=2, **GREEDY)
    assert both.text_of(0) == both.text_of(1) == plain.ask(PROMPT, **GREEDY).text


def test_the_head_drafts_inside_a_grammar(load, mtp, head_drafts):
    settings = {"schema": {"type": "array", "items": FORM, "minItems": 3, "maxItems": 3}, "max_tokens": 300}
    drafted = load(mtp, **HEAD).ask(PROMPT, **settings)
    assert head_drafts
    assert drafted.finished.forced_tokens > 0
    assert_partly_accepted(drafted)
    assert drafted.text == load(mtp, speculation=False).ask(PROMPT, **settings).text


def test_the_head_is_silent_where_a_draft_costs_more_than_it_saves(load, mtp, monkeypatch):
    monkeypatch.setattr(StepCosts, "seconds", lambda _, tokens, depth: float(tokens))
    assert load(mtp, **HEAD).ask(PROMPT, **GREEDY).finished.drafted_tokens == 0


def test_spec_type_without_mtp_leaves_the_head_out(load, mtp, head_drafts):
    result = load(mtp, options={"spec_type": "ngram-mod"}).ask(PROMPT, **REPETITIVE)
    assert result.finished.drafted_tokens > 0
    assert not head_drafts


def test_a_head_that_the_header_counts_but_the_file_lacks_is_not_used(load, tmp_path):
    path = write_miniature(
        tmp_path / "cut.gguf", "hybrid", keys={"block_count": 5, "nextn_predict_layers": 1}
    )
    model = load(path, options={"spec_type": "draft-mtp"})
    assert "no MTP head" in model.loaded.warnings[0]
    assert model.ask(PROMPT).finished.completion_tokens == 8


def test_a_failing_head_fails_no_request(load, mtp, monkeypatch):
    def fail(_):
        raise WorkerError("internal_error", "llama.cpp could not compute a batch", "See the log")

    model = load(mtp, **HEAD)
    monkeypatch.setattr(HeadContext, "decode", fail)
    assert_all_same([model.ask(LONG, **GREEDY)], [load(mtp, **NO_SHORTCUTS).ask(LONG, **GREEDY)])


def test_a_reply_that_ends_inside_a_draft_can_be_continued_twice(load, mtp, no_ngrams):
    """A stop string leaves the state just rolled back, and two requests then share it."""
    model, plain = load(mtp, **HEAD), load(mtp, **NO_SHORTCUTS)
    text = plain.ask(LONG, **GREEDY).text
    for end in range(6, 40, 7):
        first = model.ask(LONG, stop=[text[end : end + 4]], **GREEDY)
        prompt, settings = [*first.finished.tokens, 310], GREEDY | {"max_tokens": 4}
        expected = plain.ask(prompt, **settings)
        assert_all_same(model.together([prompt, prompt], **settings), [expected, expected])
