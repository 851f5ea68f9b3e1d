"""The faster CPU paths that llama.cpp can do without."""

import re
from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True)
class OptionalPath:
    title: str
    # A line that the worker writes before it first uses the path.
    log_pattern: re.Pattern[str]
    # Part of the name of the library that holds its code.
    library: str
    cost: str
    remedy: str


# Each name is a YAML key, and an optional bool of LlamaSpec that is on unless it is false.
PATHS: Final = {
    "repack": OptionalPath(
        title="weight repacking",
        log_pattern=re.compile(r" (AMX|CPU_(REPACK|KLEIDIAI|RISCV64_\w+)) model buffer size"),
        library="ggml-cpu",
        cost="Prompts are slower, by up to 2.5 times on a CPU with AMX",
        remedy="Build with `make install`, or install the wheels of `make dist`; "
        "both use the right compiler flags",
    ),
    "attention_kernel": OptionalPath(
        title="the attention kernel",
        log_pattern=re.compile(r"^attention kernel: trying "),
        library="libllamayard-attention",
        cost="At long context, prompts are slower, and decoding takes twice as long or more",
        remedy="Report the crash, with the output of `llamayard doctor --json`",
    ),
}


def announced_by(line: str) -> list[str]:
    """The paths that this line of a worker's output shows to be in use."""
    return [name for name, path in PATHS.items() if path.log_pattern.search(line)]
