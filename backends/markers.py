"""What the gateway and a worker agree on outside the proto."""

# A line of the worker's output: this, then the address that it listens on.
LISTENING = "llamayard worker listening on "
# A line of its output above native frames: this, then the name of their thread.
NATIVE_STACK = "Native stack of thread "
# A line of its output above a second dump of the Python stacks.
PYTHON_STACKS_AGAIN = "Python stacks, taken with the interpreter lock:"
# Lines of its output on a fatal signal. This, then "itself" or "process 123":
SIGNAL_SENDER = "The signal was sent by "
# Or this for each frame of a fault, innermost first, then `library+0xoffset function`:
FAULTING_FRAME = "Faulting frame: "
# And this, then the instruction sets that the faulting library was built for and the CPU does not have.
CPU_LACKS = "Built for, but not in this CPU: "
# Its last line, when it exits because llama.cpp cannot go on: this, then the code that llama.cpp returned.
COMPUTE_FAILED = "llama.cpp failed a step with the fatal code "
# A worker on TCP takes a secret from this variable, and requires it in this metadata of every call.
SECRET_VARIABLE = "LLAMAYARD_WORKER_SECRET"
AUTHORIZATION = "llamayard-secret"
# Initial metadata of Run, sent before the backend sees the request. Without it, a retry is safe.
RECEIVED = "llamayard-received"
# In the command of an HTTP backend, these stand for its port and for `parameters.model`.
PORT_PLACEHOLDER, MODEL_PLACEHOLDER = "{port}", "{model}"
# The kinds of event that end a request.
LAST_EVENTS = ("finished", "error")

CHANNEL_OPTIONS = (
    # The default of 4 MiB is smaller than a picture or a recording.
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # Left on, this grows the buffer of a stream that nobody reads to many megabytes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.so_reuseport", 0),
    # The gateway bounds the calls; gRPC would drop some of a burst above a thousand.
    ("grpc.server.max_pending_requests", 1_000_000),
    ("grpc.server.max_pending_requests_hard_limit", 1_000_000),
)
# The phase of a request that waits for its reader, and has given up its slot meanwhile.
PAUSED = "paused"

# In tokens: the context size when neither the config nor the weights give one, and the batch size.
DEFAULT_CONTEXT = 4096
DEFAULT_BATCH = 512

# The samplers that follow the penalties, in llama.cpp's usual order and by llama-server's names.
SAMPLER_ORDER = ("top_k", "typ_p", "top_p", "min_p", "xtc", "infill", "temperature")
# Each of DRY's sequence breakers costs a scan of the vocabulary.
MAX_DRY_BREAKERS, MAX_DRY_BREAKER_CHARS = 64, 40
