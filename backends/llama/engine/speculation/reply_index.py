"""Each API key's latest replies, for n-gram lookup across requests (the idea of SuffixDecoding)."""

from backends.llama.engine.speculation.ngram import LONGEST, SEPARATOR, as_text
from backends.llama.tokens import Tokens

# A lookup reads all of one key's tokens, which bounds the first. A token takes four bytes.
TOKENS_PER_KEY, TOKENS_IN_ALL = 1 << 16, 1 << 20


class ReplyIndex:
    """Every key has an equal share, and its replies displace only its own oldest ones."""

    def __init__(self, tokens_per_key: int = TOKENS_PER_KEY, tokens_in_all: int = TOKENS_IN_ALL) -> None:
        self._share = tokens_per_key
        self._tokens_in_all = tokens_in_all
        self._texts: dict[str, str] = {}

    def text(self, scope: str) -> str:
        return self._texts.get(scope, "")

    def add(self, scope: str, tokens: Tokens, prompt_length: int) -> None:
        """Keep the reply with the end of its prompt, by which a repeated request finds it at once."""
        # A reply's first token is never drafted.
        if len(tokens) - prompt_length < 2:
            return
        entry = as_text(tokens[max(0, prompt_length - LONGEST) :]) + SEPARATOR
        # A repeat moves to the end, so that a loop of one request does not push out all the others.
        others = self._texts.get(scope, SEPARATOR).replace(SEPARATOR + entry, SEPARATOR)
        self._texts[scope] = (others + entry)[-self._share :]
        if (share := max(1, self._tokens_in_all // len(self._texts))) < self._share:
            self._share = share
            self._texts = {each: text[-share:] for each, text in self._texts.items()}
