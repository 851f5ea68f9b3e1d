"""Audio files made and read with PyAV alone, so that tests do not lean on the code under test."""

import io
import re

import av
import numpy as np


def encode(samples, rate, container="wav", codec="pcm_s16le", to_rate=None, layout="mono"):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=to_rate or rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def decode(data):
    """The samples of the first channel, the rate, and the codec's name."""
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.audio[0]
        resampler = av.AudioResampler("fltp")
        frames = [out for frame in container.decode(stream) for out in resampler.resample(frame)]
        samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
        return samples, stream.codec_context.sample_rate, stream.codec_context.codec.canonical_name


def tone(seconds, rate=16_000):
    return (0.3 * np.sin(np.arange(round(seconds * rate)) * 2 * np.pi * 440 / rate)).astype(np.float32)


def words(text):
    return re.findall(r"[a-z]+", text.lower())
