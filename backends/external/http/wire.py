"""The parts of a server's replies that are read. A reply that does not fit them is the server's fault."""

from typing import Annotated

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat

Count = Annotated[int, Field(ge=0, le=2**31 - 1)]


class ModelMeta(BaseModel):
    n_ctx: Count | None = None


class ListedModel(BaseModel):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None
    max_model_len: Count | None = None
    meta: ModelMeta | None = None


class Listing(BaseModel):
    # Ollama gives null when it has no models.
    data: list[ListedModel] | None


class Properties(BaseModel):
    total_slots: Count = 0
    chat_template_caps: dict[str, object] = {}


class TokenDetails(BaseModel):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class Usage(BaseModel):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class Timings(BaseModel):
    cache_n: Count = 0
    # llama-server sends -1 for a figure that it does not have yet.
    prompt_ms: FiniteFloat | None = None
    predicted_n: Annotated[int, Field(le=2**31 - 1)] = 0
    predicted_ms: FiniteFloat | None = None
    draft_n: Count = 0
    draft_n_accepted: Count = 0


class PromptProgress(BaseModel):
    total: Count
    cache: Count = 0
    processed: Count = 0


class Receipt(BaseModel):
    ignored: list[str] = []


class Logprob(BaseModel):
    id: Count = 0
    token: str = ""
    piece: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    logprob: float | None = None
    top_logprobs: list["Logprob"] | None = None


class Logprobs(BaseModel):
    """A chat's are in `content`, and so are those of llama-server's completions."""

    content: list[Logprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class ToolCall(BaseModel):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class Choice(BaseModel):
    index: Count = 0
    delta: Delta | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    # vLLM's: the stop string, or the id of the stop token.
    stop_reason: str | int | None = None


class Verbose(BaseModel):
    stopping_word: str = ""


class Chunk(BaseModel):
    choices: list[Choice] | None = None
    error: object = None
    usage: Usage | None = None
    timings: Timings | None = None
    prompt_progress: PromptProgress | None = None
    llamayard: Receipt | None = None
    verbose: Verbose | None = Field(default=None, alias="__verbose")


class Embedding(BaseModel):
    index: Count
    embedding: list[Annotated[float, Field(gt=-1e38, lt=1e38)]] = Field(min_length=1, fail_fast=True)


class Embeddings(BaseModel):
    data: list[Embedding]
    usage: Usage | None = None


class Score(BaseModel):
    index: Count
    relevance_score: FiniteFloat


class Ranking(BaseModel):
    results: list[Score]
    usage: Usage | None = None


class Tokens(BaseModel):
    tokens: list[Count] = Field(fail_fast=True)


class Text(BaseModel):
    text: str = Field(validation_alias=AliasChoices("prompt", "content"))
