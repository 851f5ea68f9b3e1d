"""From a request to the text of its prompt and the plan of its reply. No tokens yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from backends.prompt.chat.fallbacks import with_pictures_placed, without_refused_variables
from backends.prompt.chat.renderer import ChatRenderer, Templates
from backends.prompt.chat.turns import Conversation, Turn, read_turns
from backends.prompt.constraint.schema import Schema
from backends.prompt.contract import Picture, Vocabulary
from backends.prompt.escape import Escaper
from backends.prompt.function_keys import read_function_keys
from backends.prompt.plan import ReplyPlan
from backends.prompt.refusals import invalid, json_object
from backends.prompt.reply.edits import EDIT_KEYS
from backends.prompt.thinking import HARMONY_FINAL, HARMONY_THINKING, THINK_TAGS, AnswerMarks, Thinking
from backends.prompt.tools import check_tools, plan_tools
from backends.protocol import worker_pb2 as pb


@dataclass(frozen=True, slots=True)
class ChatDraft:
    """A chat that can be rendered with any selection of its turns."""

    text: str
    plan: ReplyPlan
    turns: Sequence[Turn]
    pictures: Sequence[Picture]
    render: Callable[[Sequence[Turn]], str]


def merged_sampling(defaults: pb.Sampling, request: pb.Sampling) -> pb.Sampling:
    """The request's settings laid over the model's; stop strings add up."""
    merged = pb.Sampling()
    merged.CopyFrom(defaults)
    merged.MergeFrom(request)
    return merged


class Planner:
    """Methods that take `ignored` add to it what the request asks for and cannot have."""

    def __init__(self, spec: pb.ModelSpec, vocabulary: Vocabulary | None) -> None:
        self._spec = spec
        self._keys = read_function_keys(spec.prompt.function_json)
        self.templates = Templates(spec, vocabulary, self._keys)
        self.escaper = self.templates.escaper
        if patterns := (*spec.prompt.cutstrings, *spec.prompt.extract_regex, *self._keys.patterns):
            from backends.prompt.reply.patterns import compile_go

            for pattern in patterns:
                compile_go(pattern)

    def completion(self, job: pb.Generate, ignored: list[str]) -> ReplyPlan:
        plan = self._settle(self._constraint(job), job, ignored)
        return replace(plan, line_limits=job.line_limits) if job.HasField("line_limits") else plan

    def completion_text(self, completion: pb.Completion) -> str:
        """A prompt with no template around it is the caller's own markup, so its control tokens count."""
        go, text = self.templates.go, completion.prompt.text
        key = "edit" if completion.HasField("instruction") else "completion"
        if go and not completion.raw and go.wraps(key):
            return go.complete(key, self.escaper.text(text), self.escaper.text(completion.instruction))
        if completion.HasField("instruction"):
            return self._edit_as_chat(completion)
        text = Escaper().text(text)
        return go.complete(key, text, "") if go and not completion.raw else text

    def _edit_as_chat(self, completion: pb.Completion) -> str:
        """With no `edit` template, the instruction must still reach the model."""
        ask = self.escaper.text(f"{completion.instruction}\n\n{completion.prompt.text}")
        renderer = self.templates.renderer(has_tools=False)
        text = renderer.render(Conversation([Turn("user", (ask,))], think=False))
        return _with_reply_start(text, renderer.answer_marks, self.templates.thinking(renderer), False, None)

    def chat(self, job: pb.Generate, ignored: list[str]) -> ChatDraft:
        chat = job.chat
        if not chat.messages:
            raise invalid("The chat has no messages", "Send at least one", param="messages")
        check_tools(chat)
        has_tools = bool(chat.tools) and chat.tool_choice != pb.TOOL_CHOICE_NONE
        renderer = self.templates.renderer(has_tools)
        thinking = self.templates.thinking(renderer)
        plan = replace(self._constraint(job), harmony=thinking is HARMONY_THINKING)
        tools: list[dict[str, object]] = []
        if has_tools or (self._keys.parse_without_tools and not chat.tools and plan.constraint is None):
            plan, tools = plan_tools(plan, chat, renderer.call_format, self._keys, self.templates.uses_go)
        if has_tools:
            plan = replace(plan, tool_format=self.templates.tool_format())
        turns, pictures = read_turns(chat.messages, self.escaper, thinking)
        conversation = replace(
            self._options(chat, renderer, thinking, ignored),
            tools=self.escaper.data(tools),
            must_call=plan.must_call,
            constrained=plan.constrained,
        )
        begun = turns.pop() if chat.continue_last and turns[-1].role == "assistant" else None
        conversation = without_refused_variables(conversation, renderer.render, ignored)
        turns = with_pictures_placed(replace(conversation, turns=turns), renderer.render, ignored)

        def render(selection: Sequence[Turn]) -> str:
            text = renderer.render(replace(conversation, turns=selection))
            if chat.omit_generation_prompt:
                return text
            return _with_reply_start(text, renderer.answer_marks, thinking, conversation.think, begun)

        text = render(turns)
        unnamed = [turn if turn.role == "tool" or not turn.name else replace(turn, name="") for turn in turns]
        if unnamed != turns and render(unnamed) == text:
            ignored.append("messages[].name")
        plan = _with_thinking(plan, text, thinking and thinking.as_opened(text), begun)
        answer = renderer.answer_marks.after(text)
        plan = replace(plan, answer=replace(answer, open="") if plan.continues else answer)
        plan = replace(plan, stops=self.templates.stops, reasoning_budget=_reasoning_budget(chat))
        return ChatDraft(text, self._settle(plan, job, ignored), turns, pictures, render)

    def _options(
        self, chat: pb.Chat, renderer: ChatRenderer, thinking: Thinking | None, ignored: list[str]
    ) -> Conversation:
        variables = json_object(chat.template_kwargs_json, "`chat_template_kwargs`", "chat_template_kwargs")
        switches = [variables.pop(key, None) for key in ("enable_thinking", "thinking")]
        think = (
            chat.think if chat.HasField("think") else next((v for v in switches if isinstance(v, bool)), None)
        )
        effort = chat.reasoning_effort
        if think and thinking is None:
            ignored.append("think" if chat.HasField("think") else "chat_template_kwargs.enable_thinking")
        if effort and think is None and thinking:
            think = effort != "none"
        if _reasoning_budget(chat) == 0 and thinking:
            think = False
        if effort not in ("", "none") and not renderer.reads("reasoning_effort"):
            ignored.append("reasoning_effort")
        if chat.omit_generation_prompt and not renderer.reads("add_generation_prompt"):
            ignored.append("add_generation_prompt")
        reserved = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
        unused = [key for key in variables if key in reserved or not renderer.reads(key)]
        ignored += [f"chat_template_kwargs.{key}" for key in unused]
        return Conversation(
            turns=(),
            add_generation_prompt=not chat.omit_generation_prompt,
            think=think,
            reasoning_effort="" if effort == "none" else self.escaper.text(effort),
            variables={
                key: self.escaper.data(value) for key, value in variables.items() if key not in unused
            },
            system_prompt=self.escaper.text(chat.system_prompt),
            metadata=self.escaper.data(dict(chat.metadata)),
        )

    def _constraint(self, job: pb.Generate) -> ReplyPlan:
        constraint = job.constraint
        if constraint.WhichOneof("kind") == "json_schema":
            param = constraint.param or "response_format"
            return ReplyPlan(constraint=Schema.parse(constraint.json_schema, param), param=param)
        gbnf = constraint.gbnf or self._spec.prompt.grammar
        return ReplyPlan(constraint=gbnf, param=constraint.param or "grammar") if gbnf else ReplyPlan()

    def _settle(self, plan: ReplyPlan, job: pb.Generate, ignored: list[str]) -> ReplyPlan:
        """Add stop strings and edits, except where they could break a schema."""
        prompt = self._spec.prompt
        if job.constraint.WhichOneof("kind") and plan.constraint is None:
            ignored.append(job.constraint.param or "response_format")
        schemas = [*plan.call_schemas.values(), *filter(None, [plan.schema])]
        ignored += sorted(
            {f"{schema.param}.format={name}" for schema in schemas for name in schema.unknown_formats}
        )
        if plan.schema:
            ignored += ["stop"] if any(job.sampling.stop) else []
            ignored += [key for key in EDIT_KEYS if getattr(prompt, key)]
            return replace(plan, stops=())
        if job.stream and prompt.extract_regex:
            ignored.append("extract_regex")
        stops = dict.fromkeys(filter(None, (*job.sampling.stop, *self._spec.sampling.stop, *plan.stops)))
        return replace(plan, stops=tuple(stops), edits=prompt, stream=job.stream)


def _reasoning_budget(chat: pb.Chat) -> int | None:
    return chat.reasoning_budget if chat.HasField("reasoning_budget") and chat.reasoning_budget >= 0 else None


def _is_open(text: str, thinking: Thinking) -> bool:
    return text.rstrip().endswith(thinking.open.strip())


def _with_reply_start(
    text: str, marks: AnswerMarks, thinking: Thinking | None, think: bool | None, begun: Turn | None
) -> str:
    marks = marks.after(text)
    if not text.endswith(marks.header):
        text += marks.header
    if begun and begun.text and marks.open:
        begun = replace(begun, parts=(marks.open + begun.text,))
    return text + _reply_start(text, thinking and thinking.as_opened(text), think, begun)


def _reply_start(text: str, thinking: Thinking | None, think: bool | None, begun: Turn | None) -> str:
    """What follows the template's text: an empty thought to switch thinking off, or a begun answer."""
    answer = begun.text if begun else ""
    if thinking is None:
        return answer
    if thinking is HARMONY_THINKING:
        if answer:
            return HARMONY_FINAL + answer
        return thinking.open + thinking.close if think is False else ""
    thought = begun.reasoning if begun else ""
    opening = "" if _is_open(text, thinking) else thinking.open
    if answer.lstrip().startswith(thinking.open.strip()):
        return answer if opening else answer.lstrip().removeprefix(thinking.open.strip())
    if thinking.is_over(text):
        return answer
    if thought and not answer:
        return opening + thought
    needs_switch = think is False and not (thinking.switched_off and thinking.switched_off in text)
    if needs_switch or thought or (answer and not opening):
        return opening + (thought or thinking.padding) + thinking.close + thinking.padding + answer
    return answer


def _with_thinking(plan: ReplyPlan, text: str, thinking: Thinking | None, begun: Turn | None) -> ReplyPlan:
    """Read from the end of the prompt whether a thought is open, over, or still to come."""
    marks = thinking or THINK_TAGS
    if begun and (begun.text or begun.reasoning):
        tail = text[-len(begun.text + begun.reasoning) - len(marks.open) - 4 :]
        is_open = not plan.harmony and tail.rfind(marks.open.strip()) > tail.rfind(marks.close)
        continues = bool(begun.text) and not is_open
        return replace(plan, thinking=marks if is_open else None, thinking_open=is_open, continues=continues)
    if _is_open(text, marks):
        return replace(plan, thinking=marks, thinking_open=True)
    closed = marks.is_over(text)
    # A model that is not known to think may still do so, but a grammar does not invite it to.
    return plan if closed or (thinking is None and plan.constrained) else replace(plan, thinking=marks)
