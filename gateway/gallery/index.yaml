# The built-in gallery, in LocalAI's index format. `convert` names a Hugging Face repository. Its GGUF of
# that quantisation is downloaded if it has one; otherwise its safetensors are converted on this machine.
# After a change, run `python -m scripts.check_gallery`.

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
  size: 1.40GB
  convert: {repository: bartowski/Qwen_Qwen3.5-2B-GGUF, quantize: q4_k_m}
  overrides:
    backend: llama
    mmproj: ""

- name: qwen3-4b-instruct
  description: Qwen3 4B Instruct 2507 at Q8_0. Chat and tools with no thinking step, for a laptop.
  license: apache-2.0
  tags: [chat, llm, tools]
  size: 4.28GB
  convert: {repository: bartowski/Qwen_Qwen3-4B-Instruct-2507-GGUF, quantize: q8_0}
  overrides:
    backend: llama

- name: gemma-4-e4b
  description: Gemma 4 E4B Instruct at Q4_0. Multilingual chat that also reads pictures.
  license: apache-2.0
  tags: [chat, llm, tools, vision]
  size: 5.15GB
  convert: {repository: ggml-org/gemma-4-E4B-it-GGUF, quantize: q4_0}
  overrides:
    backend: llama

- name: qwen3.5-9b
  description: Qwen3.5 9B at Q4_K_M. Chat, tools and thinking, best on a GPU.
  license: apache-2.0
  tags: [chat, llm, tools, thinking]
  size: 5.68GB
  convert: {repository: unsloth/Qwen3.5-9B-GGUF, quantize: q4_k_m}
  overrides:
    backend: llama
    mmproj: ""

- name: gpt-oss-20b
  description: gpt-oss 20B in its native MXFP4. A mixture of experts for reasoning and tools, quick for its size.
  license: apache-2.0
  tags: [chat, llm, tools, thinking]
  size: 12.11GB
  convert: {repository: ggml-org/gpt-oss-20b-GGUF, quantize: mxfp4}
  overrides:
    backend: llama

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
