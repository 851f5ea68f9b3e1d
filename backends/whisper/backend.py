"""Serves Transcribe jobs, one window of sound at a time."""

import re
import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from backends.base import Progress, SerialBackend
from backends.call import Call
from backends.errors import WorkerError
from backends.media.decoding import Recording
from backends.media.loading import describe_load, read_ahead
from backends.media.options import Options, config_of
from backends.media.upload import open_audio
from backends.protocol import worker_pb2 as pb
from backends.whisper.engine import LANGUAGES, Engine, Task
from backends.whisper.windows import SAMPLE_RATE, windows

# The most that whisper.cpp runs side by side.
MAX_BEAMS = 8


class WhisperBackend(SerialBackend):
    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        self._media = spec.media
        beam_size = Options(spec).integer("beam_size", 1, MAX_BEAMS) or 1
        read_ahead(Path(spec.weights), progress)
        progress("loading weights", 0)
        use_gpu = not spec.llama.HasField("gpu_layers") or spec.llama.gpu_layers != 0
        self._engine = Engine(Path(spec.weights), spec.threads, use_gpu, beam_size)
        try:
            self._language(spec.media.language)
        except WorkerError as error:
            remedy = f"Correct parameters.language in {config_of(spec)}"
            raise WorkerError("model_config_invalid", error.cause, remedy) from None
        why_cpu = "this build of whisper.cpp found no GPU that it can use"
        return describe_load(spec, "transcription", [self._engine.device], why_cpu)

    def run(self, call: Call) -> Iterator[pb.Event]:
        job = call.request.transcribe
        with open_audio(job) as file:
            yield from self._transcribe(call, self._task(job), Recording(file))

    def _transcribe(self, call: Call, task: Task, recording: Recording) -> Iterator[pb.Event]:
        started = time.monotonic()
        given = self._engine.count_tokens(task.prompt)
        kept = min(given, self._engine.prompt_limit)
        # Decoding starts before the acceptance, so that a stream of unreadable audio is refused with 400.
        rest = windows(recording.blocks(SAMPLE_RATE))
        first = list(islice(rest, 1))
        yield pb.Event(accepted=pb.Accepted(prompt_tokens=kept, trimmed_tokens=given - kept))

        def cancelled() -> bool:
            self.beat()
            return call.cancelled

        call.phase, audio_s = "transcribing", 0.0
        for window in chain(first, rest):
            if cancelled():
                return
            audio_s = window.end_s
            for segment in self._engine.hear(window, task, cancelled) if window.samples.size else ():
                call.completion_tokens += len(segment.tokens)
                yield pb.Event(segment=segment)
        damaged = recording.damaged_packets
        yield pb.Event(
            finished=pb.Finished(
                prompt_tokens=kept,
                completion_tokens=call.completion_tokens,
                decode_ms=(time.monotonic() - started) * 1000,
                language=LANGUAGES.get(task.language, ""),
                audio_s=audio_s,
                ignored=[f"file ({damaged} damaged packets)"] if damaged else [],
            )
        )

    def _task(self, job: pb.Transcribe) -> Task:
        return Task(
            language=self._language(job.language or self._media.language),
            translate=job.translate if job.HasField("translate") else self._media.translate,
            prompt=job.prompt.replace("\0", " "),
            temperature=job.temperature,
            word_times=job.word_times,
        )

    def _language(self, name: str) -> str:
        """The code for `de`, `de-AT` or `German`; empty when it is to be detected."""
        wanted = re.split(r"[-_]", name.strip().lower())[0]
        if wanted in ("", "auto"):
            return "" if self._engine.multilingual else "en"
        for code in self._engine.languages:
            if wanted in (code, LANGUAGES[code]):
                return code
        raise WorkerError(
            "invalid_request",
            f"This model does not know the language {name!r}",
            f"Leave it out, or give one of {', '.join(sorted(self._engine.languages))}",
            param="language",
        )
