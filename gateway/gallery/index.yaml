# The built-in gallery, in LocalAI's index format. An entry with `convert` is made from a
# Hugging Face safetensors repository on this machine.

- name: smollm2
  description: SmolLM2 135M Instruct. A very small chat model, for trying the server rather than for real work.
  license: apache-2.0
  tags: [chat, llm, starter]
  size: 145MB
  convert: {repository: HuggingFaceTB/SmolLM2-135M-Instruct, quantize: q8_0}
  overrides:
    context_size: 4096

- name: smollm2-1.7b
  description: SmolLM2 1.7B Instruct at Q4_K_M. English chat, rewriting and summaries on a small CPU.
  license: apache-2.0
  tags: [chat, llm]
  size: 1.06GB
  convert: {repository: HuggingFaceTB/SmolLM2-1.7B-Instruct, quantize: q4_k_m}

- name: smollm3
  description: SmolLM3 3B at Q8_0. Chat, tools and thinking in six languages, for a laptop.
  license: apache-2.0
  tags: [chat, llm, tools, thinking]
  size: 3.28GB
  convert: {repository: HuggingFaceTB/SmolLM3-3B, quantize: q8_0}

- name: qwen3.5-2b
  description: Qwen3.5 2B at Q4_K_M. Chat, tools and thinking on a small CPU.
  license: apache-2.0
  tags: [chat, llm, tools, thinking]
  overrides:
    backend: llama
    parameters: {model: qwen3.5-2b.gguf}
  files:
    - filename: qwen3.5-2b.gguf
      uri: huggingface://bartowski/Qwen_Qwen3.5-2B-GGUF/Qwen_Qwen3.5-2B-Q4_K_M.gguf
      sha256: 57a1085840f497d764a7fc5d346922dbde961efb54cc792ea81d694fd846a1d8

- name: qwen3-4b-instruct
  description: Qwen3 4B Instruct 2507 at Q8_0. Chat and tools with no thinking step, for a laptop.
  license: apache-2.0
  tags: [chat, llm, tools]
  overrides:
    backend: llama
    parameters: {model: qwen3-4b-instruct.gguf}
  files:
    - filename: qwen3-4b-instruct.gguf
      uri: huggingface://bartowski/Qwen_Qwen3-4B-Instruct-2507-GGUF/Qwen_Qwen3-4B-Instruct-2507-Q8_0.gguf
      sha256: 260b5b5b6ad73e44df81a43ea1f5c11c37007b6bac18eb3cd2016e8667c19662

- name: gemma-4-e4b
  description: Gemma 4 E4B Instruct at Q4_K_M. Multilingual chat that also reads pictures.
  license: apache-2.0
  tags: [chat, llm, tools, vision]
  overrides:
    backend: llama
    mmproj: gemma-4-e4b.mmproj.gguf
    parameters: {model: gemma-4-e4b.gguf}
  files:
    - filename: gemma-4-e4b.gguf
      uri: huggingface://ggml-org/gemma-4-E4B-it-GGUF/gemma-4-E4B-it-Q4_K_M.gguf
      sha256: 90ce98129eb3e8cc57e62433d500c97c624b1e3af1fcc85dd3b55ad7e0313e9f
    - filename: gemma-4-e4b.mmproj.gguf
      uri: huggingface://ggml-org/gemma-4-E4B-it-GGUF/mmproj-gemma-4-E4B-it-bf16.gguf
      sha256: 4c199e460410ba219a8c63930a7121154e1c70cdf66044858f767966332e5a54

- name: qwen3.5-9b
  description: Qwen3.5 9B at Q4_K_M. Chat, tools and thinking, best on a GPU.
  license: apache-2.0
  tags: [chat, llm, tools, thinking]
  overrides:
    backend: llama
    parameters: {model: qwen3.5-9b.gguf}
  files:
    - filename: qwen3.5-9b.gguf
      uri: huggingface://unsloth/Qwen3.5-9B-GGUF/Qwen3.5-9B-Q4_K_M.gguf
      sha256: 03b74727a860a56338e042c4420bb3f04b2fec5734175f4cb9fa853daf52b7e8

- name: gpt-oss-20b
  description: gpt-oss 20B in its native MXFP4. A mixture of experts for reasoning and tools, quick for its size.
  license: apache-2.0
  tags: [chat, llm, tools, thinking]
  overrides:
    backend: llama
    parameters: {model: gpt-oss-20b.gguf}
  files:
    - filename: gpt-oss-20b.gguf
      uri: huggingface://ggml-org/gpt-oss-20b-GGUF/gpt-oss-20b-mxfp4.gguf
      sha256: be37a636aca0fc1aae0d32325f82f6b4d21495f06823b5fbc1898ae0303e9935

- name: minilm
  description: all-MiniLM-L6-v2. English sentence embeddings in 384 dimensions.
  license: apache-2.0
  tags: [embeddings]
  size: 46MB
  convert: {repository: sentence-transformers/all-MiniLM-L6-v2, quantize: f16}

- name: minilm-rerank
  description: ms-marco-MiniLM-L6-v2. A cross-encoder that ranks English passages against a query.
  license: apache-2.0
  tags: [rerank]
  size: 46MB
  convert: {repository: cross-encoder/ms-marco-MiniLM-L6-v2, quantize: f16}

- name: smolvlm
  description: SmolVLM 256M Instruct. A very small chat model that reads pictures.
  license: apache-2.0
  tags: [chat, vision]
  size: 518MB
  convert: {repository: HuggingFaceTB/SmolVLM-256M-Instruct, quantize: f16}

- name: whisper-tiny
  description: Whisper tiny. Multilingual transcription, and translation into English.
  license: apache-2.0
  tags: [transcription, audio]
  size: 78MB
  convert: {repository: openai/whisper-tiny, quantize: f16}
  overrides:
    backend: whisper

- name: piper-ljspeech
  description: Piper en_US-ljspeech-medium. An American English voice.
  license: mit
  tags: [speech, tts, audio]
  overrides:
    backend: piper
    parameters: {model: piper-ljspeech.onnx}
  files:
    - filename: piper-ljspeech.onnx
      uri: huggingface://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
      sha256: 6f52a751e2349abe7a76735eb09dc1875298c77ea2342ffd2fef79ff81b87f22
      size: 63531379
    - filename: piper-ljspeech.onnx.json
      uri: huggingface://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json
      sha256: 141d612cc0a95ed7efc1ca936b845c2364967f2e9217c5dbfcf69fc4d6c65860
      size: 4972
