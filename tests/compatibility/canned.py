"""A backend that does every job with a fixed answer, so that each route replies without weights."""

import struct

from backends.base import SerialBackend
from backends.protocol import worker_pb2 as pb

ABILITIES = [
    *("chat", "completion", "tokenize", "tools", "thinking"),
    *("embeddings", "rerank", "transcription", "speech", "image"),
]


class CannedBackend(SerialBackend):
    def load(self, spec, progress):
        return pb.Loaded(abilities=ABILITIES, parallel=1, placement=pb.Placement(devices=[{"name": "CPU"}]))

    def run(self, call):
        yield pb.Event(accepted={"prompt_tokens": 3})
        yield from _results(call.request)
        finished = pb.Finished(prompt_tokens=3, completion_tokens=2, decode_ms=1, tokens=[1], text="Hi")
        finished.MergeFrom(pb.Finished(language="en", audio_s=1, cache={"source": "pool", "diverged_at": 1}))
        yield pb.Event(finished=finished)


def _results(request):
    token = {"token": 1, "piece": b"Hi", "logprob": -1}
    said = {"text": "Hi", "logprobs": [token | {"alternatives": [token]}]}
    span = {"start_s": 0, "end_s": 1, "text": "Hi"}
    match request.WhichOneof("job"):
        case "generate" if request.generate.HasField("chat"):
            yield pb.Event(delta={"reasoning": "Well"})
            yield pb.Event(delta=said)
            yield pb.Event(delta={"tool_calls": [{"id": "call_1", "name": "paint", "arguments": "{}"}]})
            yield pb.Event(delta={"finish_reason": "tool_calls"})
        case "generate":
            yield pb.Event(delta=said | {"finish_reason": "stop"})
        case "embed":
            yield pb.Event(vectors={"vectors": [struct.pack("<f", 1)]})
        case "rerank":
            yield pb.Event(scores={"scores": [1]})
        case "transcribe":
            yield pb.Event(segment=span | {"words": [span], "avg_logprob": -1, "no_speech_prob": 0})
        case "speak":
            yield pb.Event(audio=b"sound")
        case "draw":
            yield pb.Event(image=b"picture")
