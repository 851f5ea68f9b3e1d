name: tiny
parameters:
  model: tiny.gguf
  top_k: 7
template:
  completion: plain
context_size: 256
kv_pool: 256
gpu_layers: 0
flash_attention: false
