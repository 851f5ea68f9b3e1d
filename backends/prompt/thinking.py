"""How each family of models marks its thoughts and its answer."""

import re
from dataclasses import dataclass, replace
from typing import Final


@dataclass(frozen=True, slots=True)
class Thinking:
    open: str
    close: str
    # The whitespace that the model expects inside an empty thought, and after one.
    padding: str = ""
    # How a prompt ends once thinking is over, if `close` alone does not tell.
    over: str = ""
    # What identifies the format in a template's source or output, if either marker alone does not.
    sign: str = ""
    # What the template's own switch writes, where the model then expects no empty thought.
    switched_off: str = ""

    def is_over(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.over or self.close)

    def as_opened(self, prompt: str) -> "Thinking":
        """Some templates open a tag of their own for each effort, such as `<think_fast>` for `<think>`."""
        found = re.search(re.escape(self.open.strip()[:-1]) + r"(_\w+>)\s*$", prompt[-200:])
        return replace(self, open=found[0], close=self.close[:-1] + found[1]) if found else self


def _thought_message(open: str, close: str) -> Thinking:
    """A thought that is a message of its own, and so ends as any other message does."""
    return Thinking(open, close, over=open + close, sign=open)


THINK_TAGS: Final = Thinking("<think>", "</think>", "\n\n")
HARMONY_THINKING: Final = _thought_message("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_FINAL: Final = "<|channel|>final<|message|>"
THINKING_FORMATS: Final = (
    Thinking(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        over="<|open|>response<|sep|>",
    ),
    _thought_message(" to=self<|message|>", "<|eom|><|start|>assistant"),
    _thought_message("<|content_thinking|>", "<|end_message|><|message_model|>"),
    replace(_thought_message("<|think|>", "<|end|><|begin|>assistant"), sign="<|begin|>assistant<|think|>"),
    THINK_TAGS,
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought\n", "<channel|>"),
    Thinking("<|START_THINKING|>", "<|END_THINKING|>"),
    Thinking("<seed:think>", "</seed:think>"),
    Thinking("<mm:think>", "</mm:think>"),
    Thinking("<think:opensource>", "</think:opensource>"),
    Thinking("<|inner_prefix|>", "<|inner_suffix|>", switched_off="Deliberation: disabled"),
    Thinking("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]", "\n"),
)


@dataclass(frozen=True, slots=True)
class AnswerMarks:
    """The markers around the text of a reply, which are no part of it."""

    open: str = ""
    closers: tuple[str, ...] = ()
    # How the prompt must end for the reply to begin with these markers.
    header: str = ""
    # What the prompt must say, if the model writes these markers only when it is asked to.
    instruction: str = ""

    def after(self, prompt: str) -> "AnswerMarks":
        return self if self.instruction in prompt else AnswerMarks()


_GRANITE_INSTRUCTION: Final = "write your response between <response></response> for each user query"
# By what identifies each in a template's source or output.
_ANSWER_MARKS: Final = {
    ">>>all\n": AnswerMarks("all\n"),
    "<|close|>response<|sep|>": AnswerMarks("", ("<|close|>response<|sep|>", "<|close|>message<|sep|>")),
    " to=user<|message|>": AnswerMarks(" to=user<|message|>", ("<|eom|>",)),
    "<|message_model|><|content_text|>": AnswerMarks(
        "<|content_text|>", ("<|end_message|>",), "<|message_model|>"
    ),
    "<|begin|>assistant<|content|>": AnswerMarks("<|content|>", ("<|end|>",)),
    "[BEGIN FINAL RESPONSE]": AnswerMarks("", ("[END FINAL RESPONSE]",)),
    _GRANITE_INSTRUCTION: AnswerMarks("<response>", ("</response>",), instruction=_GRANITE_INSTRUCTION),
}


def answer_marks_in(template_text: str) -> AnswerMarks:
    return next((row for sign, row in _ANSWER_MARKS.items() if sign in template_text), AnswerMarks())


def is_harmony(template_source: str) -> bool:
    return "<|channel|>" in template_source and "<|message|>" in template_source


def thinking_in(template_source: str) -> Thinking | None:
    if is_harmony(template_source):
        return HARMONY_THINKING
    for row in THINKING_FORMATS:
        if any(sign in template_source for sign in ([row.sign] if row.sign else [row.open, row.close])):
            return row
    return None
