"""A backend with the real prompt code and a real vocabulary, in which only the sampled tokens are scripted.

The `script` option names a JSON file:
  vocabulary  a GGUF with a tokenizer
  template    a Jinja template's source
  replies     what the model writes after no tool result, after one, and so on
  record      a file that gets a line of JSON for each chat that has tools
"""

import json
from pathlib import Path
from types import SimpleNamespace

from backends.base import Backend
from backends.llama.native import library
from backends.llama.native.library import lib
from backends.llama.native.vocabulary import LlamaVocabulary
from backends.prompt import Prompter
from backends.protocol import worker_pb2 as pb

THINK = "<think>\n"
# For the chats that an agent sends without tools, such as to get a title.
SIDE_REPLY = f"{THINK}A title.\n</think>\n\nColours"


class ScriptedModel(Backend):
    steps = 0

    def load(self, spec, progress):
        self.script = json.loads(Path(spec.options["script"]).read_text())
        self.context_size = spec.llama.context_size
        library.start()
        params = lib.llama_model_default_params()
        params.vocab_only = True
        with library.captured_log(muted=True):
            pointer = lib.llama_model_load_from_file(self.script["vocabulary"].encode(), params)
        self.vocabulary = LlamaVocabulary(SimpleNamespace(pointer=pointer))
        spec.prompt.jinja.source = self.script["template"]
        self.prompter = Prompter(spec, self.vocabulary)
        return pb.Loaded(
            abilities=["chat", "completion", "tokenize", *self.prompter.abilities],
            parallel=spec.parallel,
            context_size=self.context_size,
            placement=pb.Placement(devices=[pb.Device(name="CPU")], reason="a script needs no device"),
        )

    def status(self):
        return pb.Status(steps=self.steps)

    def submit(self, call):
        try:
            if call.request.HasField("tokenize"):
                call.send(pb.Event(finished=self.prompter.tokenize(call.request.tokenize)))
            else:
                self.generate(call)
        except Exception as error:
            call.fail(error)

    def generate(self, call):
        chat = call.request.generate.chat
        prompt = self.prompter.prepare(call.request.generate, self.context_size)
        results = [message for message in chat.messages if message.role == "tool"]
        reply = self.script["replies"][len(results)] if chat.tools else SIDE_REPLY
        if self.text(prompt.items[-8:]).endswith(THINK):
            reply = reply.removeprefix(THINK)
        tokens = self.vocabulary.tokenize(reply, parse_special=True)
        call.send(pb.Event(accepted=pb.Accepted(prompt_tokens=len(prompt.items), ignored=prompt.ignored)))
        reader = prompt.reader()
        deltas = [delta for token in tokens if not reader.stopped for delta in reader.feed(token)]
        for delta in [*deltas, *reader.finish(cut_short=False)]:
            call.send(pb.Event(delta=delta))
        self.steps += len(tokens)
        if chat.tools:
            step = {"prompt": list(prompt.items), "reply": tokens, "text": self.text(prompt.items)}
            step |= {"tools": [tool.name for tool in chat.tools], "cache_scope": call.request.cache_scope}
            with open(self.script["record"], "a") as record:
                print(json.dumps(step), file=record)
        call.send(
            pb.Event(finished=pb.Finished(prompt_tokens=len(prompt.items), completion_tokens=len(tokens)))
        )

    def text(self, tokens):
        return b"".join(map(self.vocabulary.piece, tokens)).decode(errors="replace")
