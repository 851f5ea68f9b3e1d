"""The fields that llama-server takes both on its own routes and in OpenAI's requests."""

from collections.abc import Iterator
from typing import Annotated, Any, Final

from pydantic import BeforeValidator, Field

from backends.markers import SAMPLER_ORDER
from backends.protocol import worker_pb2 as pb
from gateway.api.common.fields import INT32_MAX, SamplingFields
from gateway.api.http.body import Body

MAX_ADAPTERS: Final = 256
MAX_ADAPTER_SCALE: Final = 100

# In their usual order, each with the values that switch it off.
_SAMPLERS: Final[dict[str, dict[str, float]]] = {
    "penalties": {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "infill": {},
    "temperature": {"temperature": 1},
}
# The worker lacks this one. It does nothing without a field of its own, which is reported as ignored.
_IDLE_SAMPLER: Final = "top_n_sigma"
_LETTERS: Final = dict(zip("edkypmxits", (*_SAMPLERS, _IDLE_SAMPLER), strict=True))


def _spelt_out(value: Any) -> Any:
    return [_LETTERS.get(letter, letter) for letter in value[:100]] if isinstance(value, str) else value


Samplers = Annotated[
    list[Annotated[str, Field(max_length=200)]], Field(max_length=64), BeforeValidator(_spelt_out)
]


class AdapterScale(Body):
    """It chooses among the config's adapters. A request can never name a file."""

    id: Annotated[int, Field(ge=0, le=INT32_MAX)]
    scale: Annotated[float, Field(ge=-MAX_ADAPTER_SCALE, le=MAX_ADAPTER_SCALE)] = 0


class LlamaFields(SamplingFields):
    samplers: Samplers | None = None
    lora: list[AdapterScale] = Field([], max_length=MAX_ADAPTERS, fail_fast=True)

    def adapter_scales(self) -> list[pb.AdapterScale]:
        return [pb.AdapterScale(id=entry.id, scale=entry.scale) for entry in self.lora]

    def sampling(self, max_tokens: int | None, stops: list[str]) -> pb.Sampling:
        sampling = super().sampling(max_tokens, stops)
        for name, value in self._switched_off().items():
            setattr(sampling, name, value)
        if "infill" in (self.samplers or ()):
            sampling.infill = True
        if (order := self._order()) != [name for name in SAMPLER_ORDER if name in order]:
            sampling.samplers.extend(order)
        return sampling

    def ignored(self) -> list[str]:
        return [*self.unknown(), *self._unused_sampling()]

    def _unused_sampling(self) -> Iterator[str]:
        """The fields that will not be followed. The worker always applies the penalties and DRY first."""
        listed = [name for name in self.samplers or () if name != _IDLE_SAMPLER]
        applied = [*(name for name in ("penalties", "dry") if name in listed), *self._order()]
        if listed != applied or (listed and self.mirostat):
            yield "samplers"
        yield from (
            name for name, off in self._switched_off().items() if getattr(self, name) not in (None, off)
        )

    def _order(self) -> list[str]:
        return [name for name in dict.fromkeys(self.samplers or ()) if name in SAMPLER_ORDER]

    def _switched_off(self) -> dict[str, float]:
        """As in llama-server, a sampler that the list leaves out is not used. Mirostat replaces the list."""
        if self.samplers is None or self.mirostat:
            return {}
        unlisted = (values for name, values in _SAMPLERS.items() if name not in self.samplers)
        return {name: value for values in unlisted for name, value in values.items()}
