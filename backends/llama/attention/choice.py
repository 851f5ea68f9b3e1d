"""Chooses the process's attention kernel, and reports which one has served."""

import functools
import sys
from typing import Final

from backends.llama.attention import build, check
from backends.llama.attention.hook import Hook, Unavailable, install
from backends.llama.options import switched_on
from backends.protocol import worker_pb2 as pb

GGML: Final = "ggml"
_SLOWER: Final = "Long contexts are slower"


@functools.cache
def verified() -> tuple[Hook, str]:
    """The best instruction set of this CPU, once its kernel has agreed with ggml's. Raises Unavailable."""
    hook = install()
    name = next(filter(hook.select, build.instruction_sets()), None)
    if not name:
        raise Unavailable("this CPU has no AVX2", "It needs AVX2 and FMA; in a virtual machine, pass them on")
    # The gateway reads this line, so that it can switch the kernel off after a crash.
    print(f"attention kernel: trying {name}", file=sys.stderr, flush=True)
    if problem := check.disagreement(hook, name):
        hook.select(None)
        raise Unavailable(
            problem,
            "Build it with another compiler, and report it with the output of `llamayard doctor --json`",
        )
    return hook, name


class CpuAttention:
    """Make it before the first context. The choice holds for every model in the process."""

    def __init__(self, settings: pb.LlamaSpec) -> None:
        self._hook: Hook | None = None
        self._reason = ""
        if not switched_on(settings, "attention_kernel"):
            if verified.cache_info().currsize:
                install().select(None)
            return
        try:
            self._hook, self._name = verified()
        except Unavailable as error:
            self._reason = f"The attention kernel is off, since {error.cause}. {_SLOWER}. {error.remedy}"
        else:
            self._hook.select(self._name)
            self._before = self._hook.served, self._hook.declined

    def status(self) -> pb.CpuAttention:
        if not self._hook:
            return pb.CpuAttention(kernel=GGML, reason=self._reason)
        if self._hook.served > self._before[0]:
            return pb.CpuAttention(kernel=self._name)
        if self._hook.declined > self._before[1]:
            needs = "caches of type f16 or q8_0, and head sizes that are multiples of 16"
            return pb.CpuAttention(kernel=GGML, reason=f"The attention kernel takes only {needs}. {_SLOWER}")
        return pb.CpuAttention()
