from backends.llama.engine.speculation.reply_index import ReplyIndex
from benchmarks.drafts.recordings import aider_sessions
from benchmarks.drafts.steps import Replayer, Totals

HISTORY = """
# aider chat started at 2025-01-01 10:00:00

> Added a.py to the chat.

#### Rename x

<<<<<<< SEARCH
x = 1
=======
y = 1
>>>>>>> REPLACE

> Applied edit to a.py

#### Thanks

Welcome.

# aider chat started at 2025-01-02 10:00:00

#### Hello

Hi.
"""


def test_a_prompt_holds_its_own_session_and_what_its_reply_quotes():
    edit, thanks, hello = aider_sessions(HISTORY)
    assert edit.reply.endswith(">>>>>>> REPLACE") and (thanks.reply, hello.reply) == ("Welcome.", "Hi.")
    assert "x = 1" in edit.prompt and "y = 1" not in edit.prompt
    assert edit.reply in thanks.prompt and "Applied edit" in thanks.prompt
    assert "Rename" not in hello.prompt


def test_each_token_takes_a_step_or_is_an_accepted_draft():
    replayer, first, again = Replayer(ReplyIndex()), Totals(), Totals()
    for totals in (first, again):
        replayer.replay(list(range(20)), list(range(100, 164)), totals)
    assert (first.steps, first.drafted, first.cost) == (64, 0, 64)
    assert again.steps + again.accepted == 64 and again.drafted == again.accepted >= 48
