# A chat model that uses the template inside its GGUF file. Only parameters.model is required.
name: chat
context_size: 4096
overflow: trim        # drop the oldest turns of a chat that has grown too long
keep_alive: 30m
parameters:
  model: smollm2.gguf
  temperature: 0.7
