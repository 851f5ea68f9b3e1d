"""Serves Speak jobs, one sentence at a time."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
from piper import SynthesisConfig

from backends.base import Progress, SerialBackend
from backends.call import Call
from backends.errors import WorkerError
from backends.media.decoding import Samples
from backends.media.encoding import Encoder
from backends.media.loading import describe_load, read_ahead
from backends.media.options import Options, config_of
from backends.piper.phrases import paragraphs, phrases
from backends.piper.voice import open_voice
from backends.protocol import worker_pb2 as pb

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
# Lossy codecs overshoot, and would clip at full scale.
PEAK = 0.9
# Each sentence is scaled to PEAK, but one that is only breath must not become a roar.
QUIETEST_PEAK = 0.1
LISTED_VOICES = 20


class PiperBackend(SerialBackend):
    can_pause = True

    def load(self, spec: pb.ModelSpec, progress: Progress) -> pb.Loaded:
        options, weights = Options(spec), Path(spec.weights)
        self._style = SynthesisConfig(
            length_scale=options.number("length_scale", 0.25, 4),
            noise_scale=options.number("noise_scale", 0, 2),
            noise_w_scale=options.number("noise_w", 0, 2),
        )
        pause_s = options.number("sentence_silence", 0, 5)
        self._pause_s = 0.2 if pause_s is None else pause_s
        self._own_names = {"default", spec.name.lower(), weights.stem.lower(), weights.name.lower()}
        read_ahead(weights, progress)
        progress("loading weights", 0)
        before_bytes = psutil.Process().memory_info().rss
        self._voice = open_voice(weights, spec.threads)
        device = pb.Device(
            name="CPU", weights_bytes=max(0, psutil.Process().memory_info().rss - before_bytes)
        )
        warnings = []
        try:
            self._style.speaker_id = self._speaker(spec.media.voice)
        except KeyError:
            warnings.append(f"tts.voice in {config_of(spec)} is ignored: no speaker is {spec.media.voice!r}")
        return describe_load(spec, "speech", [device], "Piper voices run on the CPU", warnings)

    def run(self, call: Call) -> Iterator[pb.Event]:
        started, job = time.monotonic(), call.request.speak
        style, ignored = self._read(job)
        rate = self._voice.config.sample_rate
        encoder = Encoder(job, rate)
        yield pb.Event(accepted=pb.Accepted(ignored=ignored))

        controls = self._voice.session.controls = onnxruntime.RunOptions()
        # A stopped run logs an error of its own.
        controls.log_severity_level = 4
        call.on_change = lambda: setattr(controls, "terminate", call.cancelled)
        call.phase, spoken = "speaking", 0
        try:
            for samples in self._speak(job.text, style, self._pause_s / (job.speed or 1)):
                self.beat()
                spoken += samples.size
                if data := encoder.add(samples):
                    yield pb.Event(audio=data)
                    # Another request may have spoken meanwhile.
                    self._voice.session.controls = controls
        except Exception:
            if call.cancelled:
                return
            raise
        yield pb.Event(audio=encoder.finish())
        elapsed_ms = (time.monotonic() - started) * 1000
        yield pb.Event(finished=pb.Finished(decode_ms=elapsed_ms, audio_s=spoken / rate))

    def _speak(self, text: str, style: SynthesisConfig, pause_s: float) -> Iterator[Samples]:
        voice, rate, first = self._voice, self._voice.config.sample_rate, True
        for paragraph in paragraphs(text):
            for sentence in filter(None, voice.phonemize(paragraph)):
                pause = 0 if first else round(pause_s * rate)
                for phrase in phrases(sentence):
                    sound = np.asarray(
                        voice.phoneme_ids_to_audio(voice.phonemes_to_ids(phrase), style)
                    ).ravel()
                    gain = PEAK / max(float(np.abs(sound).max()), QUIETEST_PEAK)
                    yield np.pad(sound * gain, (pause, 0)).astype(np.float32)
                    pause, first = 0, False
        if first:
            # Text with nothing to say still gets a file that players open.
            yield np.zeros(rate // 10, np.float32)

    def _read(self, job: pb.Speak) -> tuple[SynthesisConfig, list[str]]:
        """The job's settings, and the fields that this voice cannot honour."""
        config, ignored = self._voice.config, ["instructions"] if job.instructions else []
        if job.language and _base_language(job.language) != _base_language(config.espeak_voice):
            ignored.append("language")
        speaker = self._style.speaker_id
        try:
            speaker = self._speaker(job.voice) if job.voice else speaker
        except KeyError:
            if job.voice.lower() not in OPENAI_VOICES:
                raise self._no_such_voice(job.voice) from None
            ignored.append("voice")
        length_scale = (self._style.length_scale or config.length_scale) / (job.speed or 1)
        return replace(self._style, speaker_id=speaker, length_scale=length_scale), ignored

    def _speaker(self, name: str) -> int | None:
        """A speaker by name or number, or None for the model's default. Raises KeyError."""
        config, wanted = self._voice.config, name.strip().lower()
        speakers: dict[str, int | None] = dict.fromkeys({"", *self._own_names}, self._style.speaker_id)
        speakers |= {str(number): number for number in range(config.num_speakers)}
        speakers |= {label.lower(): number for label, number in config.speaker_id_map.items()}
        return speakers[wanted]

    def _no_such_voice(self, name: str) -> WorkerError:
        names = list(self._voice.config.speaker_id_map) or ["default"]
        listed = ", ".join(names[:LISTED_VOICES]) + (" and more" if len(names) > LISTED_VOICES else "")
        return WorkerError(
            "invalid_request",
            f"This model has no voice {name!r}",
            f"Leave it out, or give: {listed}",
            "voice",
        )


def _base_language(tag: str) -> str:
    return re.split(r"[-_]", tag.strip().lower())[0]
