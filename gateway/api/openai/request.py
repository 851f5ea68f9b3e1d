"""The fields that chats, completions and edits have in common."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import (
    INT32_MAX,
    MAX_BIASES,
    MAX_CHOICES,
    SamplingFields,
    Stops,
    TokenId,
    TokenLimit,
    missing,
    one_constraint,
    schema_constraint,
)
from gateway.api.common.llama_fields import LlamaFields
from gateway.api.http.body import Body

Bias = Annotated[float, Field(ge=-100, le=100)]


def _few_biases(value: Any) -> Any:
    """pydantic would count them only after it had validated them all."""
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"it should have at most {MAX_BIASES} entries, not {len(value)}")
    return value


class StreamOptions(Body):
    include_usage: bool = False
    # As in vLLM: with `include_usage`, the chunks of text carry the counts so far.
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    name: str = ""
    # Every schema is enforced, strict or not.
    strict: bool = False
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    # Where llama.cpp's clients put the schema.
    definition: dict[str, Any] | None = Field(None, alias="schema")

    def constraint(self) -> pb.Constraint | None:
        schema = self.json_schema.definition if self.json_schema else self.definition
        if schema is None and self.type == "json_schema":
            raise missing("response_format.json_schema.schema")
        if schema is None and self.type == "text":
            return None
        return schema_constraint(schema, "response_format")


class PredictFields(SamplingFields):
    # llama-server's name for the token limit. The route's own field comes first.
    n_predict: TokenLimit | None = None

    def sampling(self, max_tokens: int | None, stops: list[str]) -> pb.Sampling:
        return super().sampling(self.n_predict if max_tokens is None else max_tokens, stops)

    def overruled(self, max_tokens: int | None) -> list[str]:
        return [] if max_tokens is None or self.n_predict in (None, max_tokens) else ["n_predict"]


class GenerationRequest(PredictFields, LlamaFields):
    model: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stops = Field([])
    logit_bias: Annotated[dict[TokenId, Bias], BeforeValidator(_few_biases)] = Field({})
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    grammar: str = ""
    json_schema: dict[str, Any] | None = None
    n_keep: Annotated[int, Field(ge=0, le=INT32_MAX)] | None = None

    def job(self, max_tokens: int | None, top_logprobs: int | None) -> pb.Generate:
        """Build the job without its input, which the caller adds."""
        job = pb.Generate(
            sampling=self.sampling(max_tokens, self.stop),
            n=self.n,
            constraint=self._constraint(),
            top_logprobs=top_logprobs,
            stream=self.stream,
            n_keep=self.n_keep,
            lora=self.adapter_scales(),
        )
        job.sampling.logit_bias.update(self.logit_bias)
        return job

    def _constraint(self) -> pb.Constraint | None:
        formatted = self.response_format.constraint() if self.response_format else None
        if formatted is not None and self.json_schema is not None:
            # Clients that serve many servers ask in both ways, which is no conflict.
            same = (schema_constraint(schema, "response_format") for schema in (None, self.json_schema))
            formatted = None if formatted in same else formatted
        return one_constraint(self.grammar, self.json_schema, formatted)
