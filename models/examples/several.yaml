# One file may list several models.
- name: embed
  embeddings: true
  pinned: true        # never unloaded to make room
  parameters:
    model: minilm.gguf

# For clients that have a model's name built in.
- name: gpt-4o
  alias: chat
