"""Opens a Piper voice. `PiperVoice.load` would take its thread count from the host, and cannot be stopped."""

import ctypes
import json
from pathlib import Path
from typing import Any

import onnxruntime
from piper import PiperConfig, PiperVoice

from backends.errors import WorkerError

# glibc's setting for the size from which a block goes back to the system when it is freed.
M_MMAP_THRESHOLD = -3
LARGE_BLOCK_BYTES = 1024**2

_REMEDY = "A voice is two files, NAME.onnx and NAME.onnx.json; `llamayard pull piper-ljspeech` fetches one"


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Setting `controls.terminate`, from any thread, makes a run under way raise."""

    controls: onnxruntime.RunOptions | None = None

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        return super().run(output_names, input_feed, run_options or self.controls)


def open_voice(weights: Path, threads: int) -> PiperVoice:
    config = _read_config(weights.with_name(f"{weights.name}.json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # The arena, or else the heap, would keep the memory of the longest sentence for ever.
    options.enable_cpu_mem_arena = False
    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES)
    try:
        session = Session(str(weights), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no other base.
        detail = str(error).rpartition("failed:")[2].strip()
        raise WorkerError(
            "model_load_failed", f"{weights} is not a whole ONNX model: {detail}", _REMEDY
        ) from None
    if not {"input", "input_lengths", "scales"} <= {tensor.name for tensor in session.get_inputs()}:
        raise WorkerError("model_load_failed", f"{weights} is an ONNX model, but not a Piper voice", _REMEDY)
    voice = PiperVoice(session, config, download_dir=weights.parent)
    try:
        voice.phonemize("a")
    except (ImportError, RuntimeError, ValueError) as error:
        raise WorkerError(
            "model_load_failed",
            f"The phonemizer for the language {config.espeak_voice!r} does not start: {error}",
            "Install the piper-tts extra for that language, or correct the voice's .json file",
        ) from None
    return voice


def _read_config(path: Path) -> PiperConfig:
    try:
        return PiperConfig.from_dict(json.loads(path.read_bytes()))
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except KeyError as error:
        problem = f"lacks the key {error}"
    except (AttributeError, TypeError, ValueError) as error:
        problem = f"is not a voice's settings: {error}"
    raise WorkerError("model_load_failed", f"{path} {problem}", _REMEDY)
