"""The converter as a child process. It reports on stdout, one JSON object a line."""

import argparse
import errno
import json
import os
import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from backends.convert.checkpoint import convert_checkpoint
from backends.convert.errors import USE_A_GGUF, ConversionError
from backends.convert.ggjt import DEFAULT_CONTEXT_SIZE, DEFAULT_RMS_NORM_EPS, convert_ggjt
from backends.convert.output import Result, atomically
from backends.convert.support import QUANTIZATIONS, Phase


class _Reporter:
    """Prints progress in steps of a thousandth. A parent that has gone ends the work with a broken pipe."""

    def __init__(self) -> None:
        self._last: tuple[Phase, float] | None = None

    def __call__(self, phase: Phase, fraction: float) -> None:
        if (now := (phase, round(fraction, 3))) != self._last:
            self._last = now
            _say({"phase": phase, "fraction": now[1]})


def _say(line: object) -> None:
    print(json.dumps(line), flush=True)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m backends.convert")
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--quantize", type=str.lower)
    parser.add_argument("--mmproj", type=Path)
    parser.add_argument("--rms-norm-eps", type=float, default=DEFAULT_RMS_NORM_EPS)
    parser.add_argument("--context-size", type=int, default=DEFAULT_CONTEXT_SIZE)
    return parser.parse_args(argv)


def _convert(options: argparse.Namespace) -> Result:
    source, output = options.source, options.output
    if options.quantize not in (None, *QUANTIZATIONS):
        raise ConversionError(
            f"{options.quantize!r} is not a quantisation", f"Choose one of {', '.join(QUANTIZATIONS)}"
        )
    originals = list(source.iterdir()) if source.is_dir() else [source]
    if output.exists() and any(_is_original(output, path, source) for path in originals):
        raise ConversionError(f"The output would replace the original, {output}", "Give it another name")
    progress = _Reporter()
    progress("converting", 0.0)
    with atomically(output) as draft:
        if source.is_dir():
            return convert_checkpoint(source, draft, options.quantize or "f16", options.mmproj, progress)
        return convert_ggjt(
            source, draft, options.quantize, progress, options.rms_norm_eps, options.context_size
        )


def _is_original(output: Path, path: Path, source: Path) -> bool:
    """In a folder, anything but an earlier conversion's result counts as the original."""
    is_input = path == source or path.suffix in (".safetensors", ".json", ".txt", ".model", ".jinja")
    return is_input and path.exists() and output.samefile(path)


def _explain(error: Exception, source: Path) -> ConversionError:
    if isinstance(error, ConversionError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ConversionError(
            "The disk filled up during the conversion", "Free some disk space", "disk_full"
        )
    if isinstance(error, OSError):
        return ConversionError(
            f"{error.filename or source}: {error.strerror}", "Check the path and its permissions"
        )
    # The model's files are JSON of any shape, so a missing or mistyped entry ends up here.
    traceback.print_exception(error)
    return ConversionError(
        f"{source} is not laid out as expected ({type(error).__name__}: {error})", USE_A_GGUF
    )


def main(argv: list[str]) -> int:
    options = _parse(argv)
    try:
        _say({"result": asdict(_convert(options))})
    except (KeyboardInterrupt, BrokenPipeError):
        return 130
    except Exception as error:
        failure = _explain(error, options.source)
        _say({"error": {"cause": failure.cause, "remedy": failure.remedy, "code": failure.code}})
        return 1
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # An interrupted quantizer is still running on its thread, and must not meet Python's shutdown.
    os._exit(main(sys.argv[1:]))
