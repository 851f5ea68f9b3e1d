# What the text routes answer, for the OpenAPI document. A test checks real replies against it.
# A stream's schema describes one of its events or lines. Only the keys that are always there are required.
x-types:
  - &text {type: string}
  - &text_or_null {type: [string, "null"]}
  - &count {type: integer, minimum: 0}
  - &ms {type: number, minimum: 0}
  - &ns {type: integer, minimum: 0, description: Nanoseconds}
  - &time {type: string, format: date-time}
  - &object {type: object}
  - &texts {type: array, items: *text}
  - &tokens {type: array, items: *count}
  - &receipt {$ref: "#/components/schemas/Receipt"}
  - &timings {$ref: "#/components/schemas/Timings"}
  - &logprobs {type: array, items: {$ref: "#/components/schemas/TokenLogprob"}}
  - &finish {enum: [stop, length, tool_calls, function_call, null]}
  - &function {type: object, properties: {name: *text, arguments: *text}}
  - &call
    properties:
      index: *count
      id: *text
      type: {enum: [function, custom]}
      function: *function
      custom: {type: object, properties: {name: *text, input: *text}}

routes:
  POST /v1/chat/completions: {application/json: ChatCompletion, text/event-stream: ChatCompletionChunk}
  POST /v1/completions: {application/json: Completion, text/event-stream: Completion}
  POST /v1/edits: {application/json: Completion, text/event-stream: Completion}
  POST /v1/responses: {application/json: Response, text/event-stream: ResponseEvent}
  POST /v1/responses/input_tokens: {application/json: TokenCount}
  GET /v1/responses/{id}: {application/json: Response}
  DELETE /v1/responses/{id}: {application/json: Deleted}
  GET /v1/models: {application/json: ModelList}
  GET /v1/models/{name}: {application/json: ListedModel}
  POST /v1/tokenize: {application/json: Tokens}
  POST /v1/detokenize: {application/json: Detokenized}
  POST /v1/messages: {application/json: AnthropicMessage, text/event-stream: AnthropicEvent}
  POST /v1/messages/count_tokens: {application/json: TokenCount}
  POST /completion: {application/json: LlamaResults, text/event-stream: LlamaResult}
  POST /infill: {application/json: LlamaResults, text/event-stream: LlamaResult}
  POST /apply-template: {application/json: AppliedTemplate}
  GET /props: {application/json: LlamaProperties}
  GET /lora-adapters: {application/json: LlamaAdapters}
  GET /health: {application/json: LlamaHealth}
  POST /api/chat: {application/json: OllamaReply, application/x-ndjson: OllamaReply}
  POST /api/generate: {application/json: OllamaReply, application/x-ndjson: OllamaReply}
  POST /api/pull: {application/json: OllamaProgress, application/x-ndjson: OllamaProgress}
  POST /api/show: {application/json: OllamaShown}
  GET /api/tags: {application/json: OllamaModels}
  GET /api/ps: {application/json: OllamaModels}
  GET /api/version: {application/json: OllamaVersion}

# By the name of the function that formats a route's errors.
errors:
  openai_error: OpenAIError
  ollama_error: OllamaError
  anthropic_error: AnthropicError
  llama_server_error: LlamaError

schemas:
  Receipt:
    description: How the request was served. In a stream, the last chunk has it.
    required: [request_id, device, queue_ms, load_ms, prefill_ms, decode_ms, cached_tokens, trimmed_tokens, ignored]
    properties:
      request_id: *text
      model: {<<: *text, description: The model whose worker answered}
      preset: *text
      device: *text_or_null
      queue_ms: *ms
      load_ms: *ms
      prefill_ms: *ms
      decode_ms: *ms
      cached_tokens: *count
      trimmed_tokens: *count
      ignored: {<<: *texts, description: The fields of the request that had no effect}
      placement: {type: [object, "null"]}
      cache: {properties: {source: *text, diverged_at: {type: [integer, "null"]}, reason: *text}}
      drafted_tokens: *count
      accepted_draft_tokens: *count
      forced_tokens: *count
      tool_format: {enum: [native, generic], description: "With tools: whether calls are in the model's own format"}
  TokenLogprob:
    required: [token, logprob, bytes]
    properties: {token: *text, logprob: {type: number, maximum: 0}, bytes: *tokens, top_logprobs: *logprobs}
  TokenCount:
    required: [input_tokens, llamayard]
    properties: {input_tokens: *count, llamayard: *receipt}
  Tokens:
    required: [tokens, llamayard]
    properties: {tokens: *tokens, llamayard: *receipt}
  Detokenized:
    required: [content, llamayard]
    properties: {content: *text, llamayard: *receipt}

  OpenAIError:
    required: [error]
    properties:
      error:
        required: [message, type, param, code]
        properties: {message: *text, type: *text, param: *text_or_null, code: *text}
  Usage:
    type: [object, "null"]
    required: [prompt_tokens, completion_tokens, total_tokens]
    properties:
      prompt_tokens: *count
      completion_tokens: *count
      total_tokens: *count
      prompt_tokens_details: {properties: {cached_tokens: *count}}
      completion_tokens_details: {properties: {reasoning_tokens: *count}}
  ChatCompletion:
    required: &envelope_keys [id, object, created, model, choices]
    properties:
      <<: &envelope
        id: *text
        object: *text
        created: *count
        model: *text
        usage: {$ref: "#/components/schemas/Usage"}
        timings: *timings
        llamayard: *receipt
      choices:
        type: array
        items:
          required: [index, message, finish_reason]
          properties:
            <<: &chat_choice
              index: *count
              logprobs: {type: [object, "null"], properties: {content: *logprobs}}
              finish_reason: *finish
            message: &chat_message
              properties:
                role: {const: assistant}
                content: *text_or_null
                reasoning_content: *text
                function_call: *function
                tool_calls:
                  type: array
                  items: *call
  ChatCompletionChunk:
    required: *envelope_keys
    properties:
      <<: *envelope
      choices:
        type: array
        items: {required: [index, delta, finish_reason], properties: {<<: *chat_choice, delta: *chat_message}}
  Completion:
    required: *envelope_keys
    properties:
      <<: *envelope
      choices:
        type: array
        items:
          required: [index, text, finish_reason]
          properties:
            index: *count
            text: *text
            finish_reason: *finish
            logprobs:
              type: [object, "null"]
              properties:
                tokens: *texts
                token_logprobs: {type: array, items: {type: [number, "null"]}}
                top_logprobs: {type: array, items: {type: [object, "null"]}}
                text_offset: *tokens
  Response:
    required: [id, object, created_at, model, status, output, usage]
    properties:
      id: *text
      object: {const: response}
      timings: *timings
      created_at: *count
      model: *text
      status: {enum: [in_progress, completed, incomplete, failed]}
      incomplete_details: {type: [object, "null"], properties: {reason: *text}}
      output:
        type: array
        items: &item
          required: [type, id, status]
          properties:
            type:
              enum:
                [reasoning, message, function_call, custom_tool_call, local_shell_call, shell_call,
                 apply_patch_call, tool_search_call]
            id: *text
            status: *text
            content: {type: array, items: {properties: {type: *text, text: *text, logprobs: *logprobs}}}
            call_id: *text
            name: *text
            namespace: *text
            arguments: {type: [string, object], description: An object in a tool_search_call}
            input: *text
            action: *object
            operation: *object
      usage:
        type: [object, "null"]
        properties: {input_tokens: *count, output_tokens: *count, total_tokens: *count}
      llamayard: *receipt
  ResponseEvent:
    required: [type, sequence_number]
    properties:
      type: *text
      sequence_number: *count
      response: {$ref: "#/components/schemas/Response"}
      output_index: *count
      item: *item
      delta: *text
      llamayard: *receipt
  Deleted:
    required: [id, deleted]
    properties: {id: *text, deleted: {const: true}}
  ListedModel:
    required: [id, object, created, owned_by]
    properties:
      id: *text
      object: {const: model}
      created: *count
      owned_by: *text
      max_model_len: &max_model_len {type: [integer, "null"]}
  ModelList:
    required: [object, data]
    properties: {object: {const: list}, data: {type: array, items: {$ref: "#/components/schemas/ListedModel"}}}

  AnthropicError:
    required: [type, error]
    properties:
      type: {const: error}
      error: {required: [type, message, code], properties: {type: *text, message: *text, code: *text}}
  AnthropicMessage:
    required: [id, type, role, model, content, stop_reason, usage]
    properties:
      id: *text
      type: {const: message}
      role: {const: assistant}
      model: *text
      content:
        type: array
        items: &block
          required: [type]
          properties:
            type: {enum: [text, thinking, tool_use]}
            text: *text
            thinking: *text
            id: *text
            name: *text
            input: *object
      stop_reason: {enum: [end_turn, max_tokens, stop_sequence, tool_use, model_context_window_exceeded, null]}
      stop_sequence: *text_or_null
      usage: &spent
        required: [input_tokens, output_tokens]
        properties: {input_tokens: *count, cache_read_input_tokens: *count, output_tokens: *count}
      llamayard: *receipt
  AnthropicEvent:
    required: [type]
    properties:
      type: *text
      message: {$ref: "#/components/schemas/AnthropicMessage"}
      index: *count
      content_block: *block
      delta: *object
      usage: *spent
      llamayard: *receipt

  OllamaError:
    required: [error]
    properties: {error: *text}
  OllamaReply:
    required: [model, created_at, done]
    properties:
      model: *text
      created_at: *time
      message:
        description: For /api/chat
        required: [role, content]
        properties: {role: *text, content: *text, thinking: *text, tool_calls: {type: array, items: *object}}
      response: {<<: *text, description: For /api/generate}
      thinking: *text
      logprobs: *logprobs
      done: {type: boolean}
      done_reason: {enum: [stop, length, load, unload]}
      context: *tokens
      total_duration: *ns
      load_duration: *ns
      prompt_eval_count: *count
      prompt_eval_duration: *ns
      eval_count: *count
      eval_duration: *ns
      llamayard: *receipt
  OllamaProgress:
    required: [status]
    properties: {status: *text, digest: *text, total: *count, completed: *count}
  OllamaShown:
    required: [model_info, details, capabilities]
    properties:
      modelfile: *text
      system: *text
      parameters: *text
      template: *text
      license: *text
      model_info: *object
      max_model_len: *max_model_len
      details: &details
        properties: {format: *text, family: *text, parameter_size: *text, quantization_level: *text}
      capabilities: *texts
      modified_at: *time
      llamayard: *receipt
  OllamaModels:
    required: [models]
    properties:
      models:
        type: array
        items:
          required: [name, model, digest, size, details]
          properties:
            name: *text
            model: *text
            digest: *text
            size: *count
            details: *details
            capabilities: *texts
            modified_at: *time
            size_vram: *count
            expires_at: *time
            context_length: *count
  OllamaVersion:
    required: [version, llamayard_version]
    properties: {version: *text, llamayard_version: *text}

  Timings:
    description: llama-server's account of the time. `prompt_n` leaves out the `cache_n` tokens that were cached.
    required: [cache_n, prompt_n, prompt_ms, predicted_n, predicted_ms]
    properties:
      cache_n: *count
      prompt_n: *count
      prompt_ms: *ms
      prompt_per_token_ms: *ms
      prompt_per_second: &rate {type: number, minimum: 0}
      predicted_n: *count
      predicted_ms: *ms
      predicted_per_token_ms: *ms
      predicted_per_second: *rate
      draft_n: *count
      draft_n_accepted: *count
  LlamaError:
    required: [error]
    properties:
      error:
        required: [code, message, type]
        properties: {code: *count, message: *text, type: *text, param: *text_or_null, reason: *text}
  LlamaResults:
    description: A list if the request has several prompts, or `n_cmpl` is over 1.
    anyOf: [&result {$ref: "#/components/schemas/LlamaResult"}, {type: array, items: *result}]
  LlamaResult:
    description: With `response_fields`, a result has only the keys that it lists.
    type: object
    properties:
      index: *count
      content: *text
      tokens: *tokens
      completion_probabilities: *logprobs
      stop: &flag {type: boolean}
      stop_type: {enum: [eos, limit, word]}
      stopping_word: *text
      model: *text
      prompt: *text
      tokens_predicted: *count
      tokens_evaluated: *count
      tokens_cached: *count
      generation_settings: *object
      has_new_line: *flag
      truncated: *flag
      timings: *timings
      llamayard: *receipt
  AppliedTemplate:
    required: [prompt, llamayard]
    properties: {prompt: *text, llamayard: *receipt}
  LlamaProperties:
    required: [default_generation_settings, total_slots, model_path, chat_template, modalities, is_sleeping]
    properties:
      default_generation_settings: {properties: {n_ctx: {type: [integer, "null"]}, params: *object}}
      total_slots: *count
      model_alias: *text
      model_path: {<<: *text, description: The name of the weights file without its folder}
      chat_template: *text
      modalities: {properties: {vision: *flag, audio: *flag}}
      build_info: *text
      is_sleeping: *flag
  LlamaAdapters:
    type: array
    items:
      required: [id, path, scale]
      properties:
        id: *count
        path: {<<: *text, description: The name of the adapter's file without its folder}
        scale: {type: number, description: The scale for requests that have no lora field}
  LlamaHealth:
    required: [status]
    properties: {status: {const: ok}}
