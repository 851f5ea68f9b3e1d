"""A LocalAI backend that imports none of our code: `server.py --addr HOST:PORT [--old]`.

A chat is answered by its last message, which may be one of the commands in `PredictStream`.
With `--old` it is a server of 2023: it wants a whole path, counts no tokens and cannot stream.
"""

import argparse
import json
import os
import time
import wave
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.json_format import MessageToDict
from PIL import Image

pb, rpc = grpc.protos_and_services("foreign.proto")


class Old(rpc.BackendServicer):
    options = None

    def Health(self, request, context):
        return pb.Reply(message=b"OK")

    def LoadModel(self, request, context):
        if not os.path.isfile(request.Model):
            return pb.Result(message=f"cannot open {request.Model}")
        return pb.Result(success=True)

    def Predict(self, request, context):
        return pb.Reply(message=request.Prompt.upper().encode())

    def Embedding(self, request, context):
        text = request.Embeddings
        values = list(request.EmbeddingTokens) or [text.count(letter) for letter in "abc"]
        return pb.EmbeddingResult(embeddings=values, layout=2 if text == "unpooled" else 0)

    def TTS(self, request, context):
        context.abort(grpc.StatusCode.UNKNOWN, "unimplemented")


class Current(Old):
    streams = 0

    def LoadModel(self, request, context):
        self.options = request
        return pb.Result(success=request.Model != "absent", message="no such weights")

    def Predict(self, request, context):
        if request.Prompt == "only streamed":
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "use the stream")
        whole, pieces = pb.Reply(), list(self.PredictStream(request, context))
        for piece in pieces:
            whole.MergeFrom(piece)
        whole.message = b"".join(piece.message for piece in pieces)
        return whole

    def PredictStream(self, request, context):
        if self.options is None:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no model is loaded")
        said = request.Messages[-1].content if request.Messages else request.Prompt
        if said == "refuse":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "that is too rude")
        if said == "fail":
            context.abort(grpc.StatusCode.INTERNAL, "the engine is unwell")
        if said == "exit":
            os._exit(3)
        if said == "describe":
            seen = {"load": MessageToDict(self.options), "predict": MessageToDict(request)}
            yield pb.Reply(message=json.dumps(seen | {"pid": os.getpid(), "streams": self.streams}).encode())
        elif said == "call":
            yield pb.Reply(chat_deltas=[{"reasoning_content": "Hm."}])
            name = json.loads(request.Tools)[0]["function"]["name"]
            for piece in ({"name": name, "arguments": '{"colour":'}, {"arguments": '"red"}'}):
                yield pb.Reply(message=b"raw", chat_deltas=[{"tool_calls": [piece]}])
        elif said == "wait":
            yield from self.wait(context)
        elif said == "babble":
            while context.is_active():
                yield pb.Reply(message=b"and on ")
        else:
            # One byte is one token, so characters arrive in pieces.
            for count, byte in enumerate(said.encode()[: request.Tokens or None], start=1):
                yield pb.Reply(message=bytes([byte]), tokens=count, prompt_tokens=7)

    def wait(self, context):
        self.streams += 1
        yield pb.Reply(message=b"Waiting")
        while context.is_active():
            time.sleep(0.02)
        self.streams -= 1

    def TokenizeString(self, request, context):
        return pb.TokenizationResponse(tokens=request.Prompt.encode())

    def Rerank(self, request, context):
        scores = [document.count(request.query) for document in request.documents]
        ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])
        return pb.RerankResult(
            results=[{"index": index, "relevance_score": score} for index, score in ranked]
        )

    def AudioTranscription(self, request, context):
        with wave.open(request.dst) as file:
            length_ns = file.getnframes() * 10**9 // file.getframerate()
        return pb.TranscriptResult(segments=[{"end": length_ns, "text": f"Heard in {request.language}"}])

    def TTS(self, request, context):
        with wave.open(request.dst, "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(bytes(2 * 1600 * len(request.text)))
        return pb.Result(success=True)

    def GenerateImage(self, request, context):
        Image.new("RGB", (request.width, request.height)).save(request.dst)
        return pb.Result(success=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--addr", required=True)
    parser.add_argument("--old", action="store_true")
    arguments = parser.parse_args()
    server = grpc.server(ThreadPoolExecutor(8))
    rpc.add_BackendServicer_to_server(Old() if arguments.old else Current(), server)
    port = server.add_insecure_port(arguments.addr)
    server.start()
    print(f"foreign server on port {port}", flush=True)
    server.wait_for_termination()
