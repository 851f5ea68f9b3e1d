# A model with no chat template of its own, prompted through Go templates.
name: instruct
context_size: 2048
parameters:
  model: instruct.gguf
roles:
  system: ""
  user: "Question: "
  assistant: "Answer: "
template:
  chat: |-
    {{.Input}}
    Answer:
stopwords: ["\nQuestion:"]
