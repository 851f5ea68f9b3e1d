"""Peak memory of the gateway and the worker while they transcribe a short recording, then a long one."""

import argparse
import re
import time
import wave
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from benchmarks.harness import Llamayard

RATE = 16_000
SAMPLE_BYTES = 2
MARK = "market"
TEXT = (
    f"The weather is nice today, so we will walk to the {MARK}. "
    "The river runs down to the sea, and the ships go out with the tide. "
    "In the evening we come home, light the fire and read until it is late."
)
LOOK_EVERY_S = 0.2


def write_recording(path: Path, speech: bytes, minutes: int) -> int:
    """Repeat the speech until the time is filled, and return how often."""
    repeats = -(-minutes * 60 * RATE * SAMPLE_BYTES // len(speech))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, SAMPLE_BYTES, RATE, 0, "NONE", ""))
        for _ in range(repeats):
            file.writeframesraw(speech)
    return repeats


def transcribe(server: Llamayard, path: Path) -> str:
    with path.open("rb") as file:
        fields = {"model": "whisper-tiny", "response_format": "text"}
        response = server.http.post(
            "/v1/audio/transcriptions", data=fields, files={"file": file}, timeout=None
        )
    return response.raise_for_status().text


def resident_mib(server: Llamayard) -> Iterator[float]:
    gateway = psutil.Process(server.process.pid)
    yield gateway.memory_info().rss / 2**20
    yield sum(worker.memory_info().rss for worker in gateway.children()) / 2**20


def measure(server: Llamayard, speech: bytes, minutes: int) -> str:
    path = server.folder / "recording.wav"
    repeats = write_recording(path, speech, minutes)
    peaks, started = [0.0, 0.0], time.perf_counter()
    with ThreadPoolExecutor() as pool:
        transcript = pool.submit(transcribe, server, path)
        while wait([transcript], LOOK_EVERY_S).not_done:
            peaks = list(map(max, peaks, resident_mib(server)))
    elapsed_s, size_bytes = time.perf_counter() - started, path.stat().st_size
    heard = len(re.findall(MARK, transcript.result(), re.IGNORECASE))
    return (
        f"{size_bytes / SAMPLE_BYTES / RATE / 60:.0f} min, {size_bytes / 2**20:.0f} MiB of wav: "
        f"{elapsed_s:.0f} s; peak of gateway {peaks[0]:.0f} MiB, of worker {peaks[1]:.0f} MiB; "
        f"heard {MARK!r} {heard} times of {repeats}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pause", type=int, default=0, help="seconds of silence after each 12 of speech")
    arguments = parser.parse_args()
    server = Llamayard(THREADS=arguments.threads, UPLOAD_LIMIT="8GB")
    server.install("whisper-tiny")
    server.install("piper-ljspeech")
    with server:
        body = {"model": "piper-ljspeech", "input": TEXT, "response_format": "pcm", "sample_rate": RATE}
        speech = server.http.post("/tts", json=body).raise_for_status().content
        speech += bytes(arguments.pause * RATE * SAMPLE_BYTES)
        server.http.post("/backend/shutdown", json={"model": "piper-ljspeech"}).raise_for_status()
        for minutes in (1, arguments.minutes):
            print(measure(server, speech, minutes), flush=True)


if __name__ == "__main__":
    main()
