"""A request to the tokens that the engine computes, checked against the context."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Final

from backends.errors import WorkerError
from backends.prompt import budget
from backends.prompt.chat.fallbacks import shows_pictures
from backends.prompt.chat.turns import Turn
from backends.prompt.contract import Picture, PictureCost, Prompt, Vocabulary, unheld_field
from backends.prompt.encoder import Encoded, Encoder
from backends.prompt.escape import PICTURE, plain_prompt, restore
from backends.prompt.infill import Infill
from backends.prompt.plan import ReplyPlan
from backends.prompt.planner import ChatDraft, Planner, merged_sampling
from backends.prompt.refusals import invalid
from backends.prompt.reply.reader import TokenReader
from backends.prompt.trimming import cut_middle, trim_turns, trimmed_size
from backends.protocol import worker_pb2 as pb

if TYPE_CHECKING:
    from backends.prompt.grammar_rules import SpecialTokens

_MAX_INFILL_CANDIDATES: Final = 256
# An ordinary tool compiles in the first time. Once tools overrun that by the second, the rest stay loose.
_TOOL_COMPILE_S: Final = 0.01
_LOOSEN_SEARCH_S: Final = 2.0


class Prompter:
    """Made once for each model. `prepare` and `tokenize` may run on any thread, and raise WorkerError."""

    def __init__(self, spec: pb.ModelSpec, vocabulary: Vocabulary) -> None:
        self._spec = spec
        self._vocabulary = vocabulary
        self._planner = Planner(spec, vocabulary)
        self._encoder = Encoder(vocabulary, self._planner.escaper)
        self._control_ids = frozenset(vocabulary.control_tokens.values())
        templates = self._planner.templates
        self.warnings = templates.warnings
        self._infill = Infill(vocabulary, self._encoder, self._planner.escaper)
        self.abilities = {"infill"} if self._infill.is_supported else set()
        try:
            thinking = templates.thinking(templates.renderer(has_tools=False))
        except WorkerError:
            return
        self.abilities |= {"tools", "thinking"} if thinking else {"tools"}

    def prepare(self, job: pb.Generate, context_size: int, picture_cost: PictureCost | None = None) -> Prompt:
        sampling = merged_sampling(self._spec.sampling, job.sampling)
        self._encoder.check_ids(list(sampling.logit_bias), "logit_bias")
        # The reply needs a cell too, unless the request is only for the prompt's log probabilities.
        limit = context_size - (0 if sampling.HasField("max_tokens") and sampling.max_tokens == 0 else 1)
        trim = job.trim if job.HasField("trim") else self._spec.prompt.trim
        target = trimmed_size(context_size, sampling) if trim else None
        ignored: list[str] = []
        if job.HasField("chat"):
            if not trim and (estimate := self._estimate_if_over(job.chat, limit)):
                raise self._too_long(Encoded(None, estimate), context_size, trim, "messages")
            draft = self._planner.chat(job, ignored)
            plan = draft.plan
            encoded, trimmed = self._fit_chat(job, draft, limit, target, picture_cost)
            ignored += ["echo"] if self._spec.prompt.echo else []
        else:
            plan = self._planner.completion(job, ignored)
            encoded, trimmed = self._fit_completion(job, limit, target)
        if encoded.items is None or encoded.size > limit:
            raise self._too_long(
                encoded, context_size, trim, "messages" if job.HasField("chat") else "prompt"
            )
        self._settle_sampling(sampling, plan, ignored)
        prompt = Prompt(
            items=encoded.items or self._empty_prompt(),
            reader=partial(TokenReader, plan, self._vocabulary.piece, self._control_ids),
            sampling=sampling,
            trimmed_tokens=trimmed,
            tool_format=plan.tool_format,
            grammar_param=plan.param,
            echo=self._echo(job),
            ignored=ignored,
        )
        if not (plan.constrained or plan.lazy):
            return prompt
        is_loosenable = any(name not in plan.call_schemas for name in plan.callable)
        loosen = partial(self._loosen, prompt, plan) if is_loosenable else None
        return replace(self._with_grammar(prompt, plan), loosen=loosen)

    def tokenize(self, job: pb.Tokenize, picture_cost: PictureCost | None = None) -> pb.Finished:
        if job.HasField("detokenize"):
            self._encoder.check_ids(job.detokenize.tokens, "tokens")
            return pb.Finished(
                text=self._encoder.text(job.detokenize.tokens), prompt_tokens=len(job.detokenize.tokens)
            )
        ignored: list[str] = []
        items: Sequence[int | Picture]
        if job.HasField("chat"):
            draft = self._planner.chat(pb.Generate(chat=job.chat), ignored)
            if job.render:
                return pb.Finished(text=plain_prompt(draft.text), ignored=ignored)
            encoded = self._encode_chat(draft.text, job.chat, draft, None, picture_cost)
            items, size = encoded.items or [], encoded.size
        else:
            items = self._vocabulary.tokenize(job.text, parse_special=True)
            items = self._encoder.with_bos(items) if job.add_special else items
            size = len(items)
        tokens = [item for item in items if isinstance(item, int)]
        return pb.Finished(tokens=tokens, prompt_tokens=size, ignored=ignored)

    def text(self, prompt: Prompt) -> str:
        """The prompt as the model reads it, without its pictures."""
        return self._encoder.text([item for item in prompt.items if isinstance(item, int)])

    def _estimate_if_over(self, chat: pb.Chat, limit: int) -> int | None:
        """Spares a hopeless chat its rendering, which would take the GIL from the engine."""
        texts = [(message.role, part.text) for message in chat.messages for part in message.parts]
        # Templates may leave out much of what the assistant said, so that counts only towards the figure.
        shown = "\n".join(text for role, text in texts if role != "assistant")
        estimate = self._encoder.estimate_if_over(shown, limit)
        return estimate and round(estimate * sum(len(text) + 1 for _, text in texts) / len(shown))

    def _encode_chat(
        self, text: str, chat: pb.Chat, draft: ChatDraft, limit: int | None, picture_cost: PictureCost | None
    ) -> Encoded:
        if draft.pictures and picture_cost is None:
            able = ", ".join(sorted({"chat", "completion", "tokenize", *self.abilities}))
            cause = f"The chat has a picture, but {self._spec.name!r} cannot see; it can do: {able}"
            raise WorkerError("unsupported_operation", cause, "Use a model with an `mmproj`", "messages")
        self._encoder.check_ids(chat.context, "context")
        return self._encoder.encode(
            text, limit=limit, before=chat.context, pictures=draft.pictures, picture_cost=picture_cost
        )

    def _fit_chat(
        self,
        job: pb.Generate,
        draft: ChatDraft,
        limit: int,
        target: int | None,
        picture_cost: PictureCost | None,
    ) -> tuple[Encoded, int]:
        """The prompt, trimmed to any `target` if it is over `limit`, and the number of tokens dropped."""
        whole = self._encode_chat(draft.text, job.chat, draft, limit, picture_cost)
        if draft.pictures and not shows_pictures(draft.turns, draft.text):
            cause = "The model's template leaves out a picture of this chat"
            raise invalid(
                cause, "Give the model a template that shows pictures, or leave it out", param="messages"
            )
        if whole.size <= limit or target is None:
            return whole, 0
        no_context = pb.Chat()

        def encode(turns: Sequence[Turn]) -> Encoded:
            # The search tries only a logarithmic number of selections.
            budget.renew()
            return self._encode_chat(draft.render(turns), no_context, draft, limit, picture_cost)

        keep = self._n_keep(job)
        turns = draft.turns
        if self._encode_chat(draft.text, no_context, draft, limit, picture_cost).size > target:
            kept_turns = self._turns_within(draft, keep)
            turns = trim_turns(
                turns, target, lambda some: encode(some).size, kept_turns, partial(self._head, keep)
            )
        fitted = encode(turns)
        if fitted.items is None or fitted.size > limit:
            return fitted, 0
        if job.chat.context and (room := target - fitted.size) > 0:
            items = self._encoder.with_bos(fitted.items, cut_middle(job.chat.context, keep, room))
            fitted = Encoded(items, fitted.size + len(items) - len(fitted.items))
        if whole.items is None:
            budget.renew()
            whole = self._encode_chat(draft.text, job.chat, draft, None, picture_cost)
        return fitted, whole.size - fitted.size

    def _turns_within(self, draft: ChatDraft, keep: int) -> int:
        """How many turns begin within the first `keep` tokens of the prompt."""
        head = len(self._head(keep, draft.text))
        position = 0
        for index, turn in enumerate(draft.turns):
            found = draft.text.find(turn.text.strip()[:200], position)
            position = max(found, position)
            if position >= head:
                return index
            position += len(turn.text.strip()) if found != -1 else 0
        return len(draft.turns)

    def _head(self, count: int, text: str) -> str:
        """The start of an escaped text that is worth about `count` tokens."""
        text = text[: count * self._vocabulary.longest_piece_bytes]
        size = len(self._encoder.text(self._encoder.tokens(text)[:count]))
        end = size
        while end < len(text) and len(restore(text[:end])) < size:
            end += size - len(restore(text[:end]))
        # The cut must not split a picture's placeholder.
        return text[
            : next(
                (found.end() for found in PICTURE.finditer(text) if found.start() < end < found.end()), end
            )
        ]

    def _fit_completion(self, job: pb.Generate, limit: int, target: int | None) -> tuple[Encoded, int]:
        completion = job.completion
        self._encoder.check_ids(completion.prompt.tokens, "prompt")
        needs_infill = completion.suffix or completion.HasField("repository")
        if needs_infill or (completion.HasField("suffix") and self._infill.is_supported):
            return self._fit_gap(completion, limit, target)
        if completion.pieces:
            whole = self._join(completion.pieces)
        elif completion.prompt.tokens:
            whole = Encoded(list(completion.prompt.tokens), len(completion.prompt.tokens))
        else:
            text = self._planner.completion_text(completion)
            whole = self._encoder.encode(text, limit=limit if target is None else None)
        if whole.items is None or whole.size <= limit or target is None:
            return whole, 0
        starts_with_bos = whole.items[0] == self._vocabulary.roles.get("bos")
        items = cut_middle(whole.items, self._n_keep(job) + starts_with_bos, target)
        return Encoded(items, len(items)), whole.size - len(items)

    def _fit_gap(self, completion: pb.Completion, limit: int, target: int | None) -> tuple[Encoded, int]:
        if not self._infill.is_supported:
            cause = f"{self._spec.name!r} has no fill-in-the-middle tokens, so it cannot take a `suffix`"
            raise WorkerError(
                "unsupported_operation", cause, "Leave `suffix` out, or use a code model", "suffix"
            )
        return self._infill.fit(completion, limit, target)

    def _join(self, pieces: Sequence[pb.Input]) -> Encoded:
        """As in llama-server, only a prompt that starts with text gets a BOS."""
        items: list[int | Picture] = []
        for piece in pieces:
            self._encoder.check_ids(piece.tokens, "prompt")
            items += piece.tokens or self._vocabulary.tokenize(piece.text, parse_special=True)
        items = items if pieces[0].tokens else self._encoder.with_bos(items)
        return Encoded(items, len(items))

    def _settle_sampling(self, sampling: pb.Sampling, plan: ReplyPlan, ignored: list[str]) -> None:
        for text, bias in sampling.text_bias.items():
            for token in self._vocabulary.tokenize(text, parse_special=False):
                sampling.logit_bias[token] = bias
        # The infill sampler compares every pair of candidates, and may end the reply whatever they are.
        may_end = "eos" in self._vocabulary.roles and not (plan.constrained or sampling.ignore_eos)
        has_few_candidates = 0 < sampling.top_k <= _MAX_INFILL_CANDIDATES and not sampling.mirostat
        before_infill = takewhile("infill".__ne__, sampling.samplers)
        has_few_candidates &= not sampling.samplers or "top_k" in before_infill
        if sampling.infill and not (may_end and has_few_candidates):
            sampling.infill = False
            ignored.append("samplers")

    def _n_keep(self, job: pb.Generate) -> int:
        return job.n_keep if job.HasField("n_keep") else self._spec.prompt.n_keep

    def _echo(self, job: pb.Generate) -> str | None:
        completion = job.completion
        if job.HasField("chat") or not (
            completion.echo if completion.HasField("echo") else self._spec.prompt.echo
        ):
            return None
        return (
            self._encoder.text(completion.prompt.tokens)
            if completion.prompt.tokens
            else completion.prompt.text
        )

    def _empty_prompt(self) -> list[int | Picture]:
        """A model needs one token to start from: the one that marks a new document."""
        roles = self._vocabulary.roles
        if (start := roles.get("bos", roles.get("eos"))) is None:
            raise invalid("The prompt is empty", "Send some text", param="prompt")
        return [start]

    @cached_property
    def _special_tokens(self) -> "SpecialTokens":
        from backends.prompt.grammar_rules import SpecialTokens

        return SpecialTokens(self._vocabulary)

    def _with_grammar(self, prompt: Prompt, plan: ReplyPlan, loose: Collection[str] = ()) -> Prompt:
        from backends.prompt.auto_grammar import AutoGrammarWriter

        writer = AutoGrammarWriter(plan, self._special_tokens, loose)
        grammar = writer.write_lazy() if plan.lazy else writer.write()
        ignored = [unheld_field(name) for name in plan.callable if name in writer.loosened]
        return replace(prompt, grammar=grammar, is_lazy=plan.lazy, ignored=[*prompt.ignored, *ignored])

    def _loosen(self, prompt: Prompt, plan: ReplyPlan, compiles: Callable[[str], bool]) -> Prompt:
        """Free the arguments of each tool that fails by itself, or of all if they fail only together."""
        names = [name for name in plan.callable if name not in plan.call_schemas]
        failing: list[str] = []
        wasted_s = 0.0
        for index, name in enumerate(names):
            started = time.monotonic()
            alone = self._with_grammar(prompt, replace(plan, callable=[name], lazy=True))
            if not compiles(alone.grammar or ""):
                failing.append(name)
            wasted_s += max(0, time.monotonic() - started - _TOOL_COMPILE_S)
            if wasted_s > _LOOSEN_SEARCH_S:
                failing += names[index + 1 :]
                break
        for loose in (failing, names):
            looser = self._with_grammar(prompt, plan, loose)
            if compiles(looser.grammar or ""):
                return looser
        # A reply that had to be constrained is refused, with the compiler's reason.
        return replace(prompt, ignored=[*prompt.ignored, "tools[].parameters"]) if plan.lazy else looser

    def _too_long(self, encoded: Encoded, context_size: int, trim: bool, param: str) -> WorkerError:
        size = f"about {encoded.size}" if encoded.items is None else str(encoded.size)
        cause = (
            f"The prompt is {size} tokens{' even without its older turns' if trim else ''}, "
            f"but the context of {self._spec.name!r} holds {context_size}, reply included"
        )
        config = self._spec.config_path or "a YAML file for the model"
        remedy = (
            f"Shorten it, or raise `context_size`{'' if trim else ' or set `overflow: trim`'} in {config}"
        )
        return WorkerError("context_length_exceeded", cause, remedy, param)
