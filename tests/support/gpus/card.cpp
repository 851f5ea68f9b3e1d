// Both ends of a simulated GPU: the card's process, and the driver that shows cards to llama.cpp.
//
// ggml's own RPC server takes one client at a time, but workers and probes share a card. Its sources are
// included here to reach the function that serves one client.
#include "log.cpp"
#include "transport.cpp"
#include "ggml-rpc.cpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <utility>

// A file that the test, the card and its clients all map. `_State` in __init__.py repeats the layout.
struct card_state {
    std::atomic<uint64_t> port, total, taken, allocated, row_lists, failures;
};

static card_state * map_state(const char * path) {
    int file = open(path, O_RDWR);
    void * state = mmap(nullptr, sizeof(card_state), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    GGML_ASSERT(state != MAP_FAILED);
    close(file);
    return (card_state *) state;
}

static void load_cpu_backend() {
    // A portable build has no backend until it is asked to load one.
    if (!ggml_backend_reg_count()) {
        ggml_backend_load_all_from_path(LIBRARIES);
    }
}

// The card computes on the CPU, and refuses buffers beyond its size.

static card_state * card;
static decltype(ggml_backend_buffer_type_i::alloc_buffer) cpu_alloc;
static decltype(ggml_backend_buffer_i::free_buffer) cpu_free;

static ggml_backend_buffer_t card_alloc(ggml_backend_buffer_type_t type, size_t size) {
    static std::mutex mutex;
    std::lock_guard<std::mutex> lock(mutex);
    bool fits = card->taken + card->allocated + size <= card->total;
    ggml_backend_buffer_t buffer = fits ? cpu_alloc(type, size) : nullptr;
    if (buffer) {
        card->allocated += size;
        cpu_free = buffer->iface.free_buffer;
        buffer->iface.free_buffer = [](ggml_backend_buffer_t buffer) {
            cpu_free(buffer);
            card->allocated -= buffer->size;
        };
    }
    return buffer;
}

extern "C" void serve_card(const char * state_path, int listener) {
    card = map_state(state_path);
    load_cpu_backend();
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    cpu->iface.get_memory = [](ggml_backend_dev_t, size_t * free, size_t * total) {
        *total = card->total;
        *free = *total - std::min<size_t>(*total, card->taken + card->allocated);
    };
    cpu_alloc = std::exchange(ggml_backend_dev_buffer_type(cpu)->iface.alloc_buffer, card_alloc);
    auto set_threads = (ggml_backend_set_n_threads_t) ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(cpu), "ggml_backend_set_n_threads");
    socket_t server(std::make_unique<socket_t::impl>(listener));
    while (socket_ptr client = server.accept()) {
        std::thread([=] {
            ggml_backend_t backend = ggml_backend_dev_init(cpu, nullptr);
            set_threads(backend, 1);
            rpc_serve_client({backend}, nullptr, client);
            ggml_backend_free(backend);
        }).detach();
    }
}

// The driver is ggml's RPC client, with two traits of real backends that a test can switch on.

static std::unordered_map<ggml_backend_dev_t, card_state *> cards;

static bool supports_op(ggml_backend_dev_t device, const ggml_tensor * op) {
    return cards.at(device)->row_lists || op->op != GGML_OP_FLASH_ATTN_EXT || !op->src[5];
}

static ggml_status graph_compute(ggml_backend_t backend, ggml_cgraph * graph) {
    static bool has_failed = false;
    has_failed |= cards.at(backend->device)->failures.exchange(0) > 0;
    return has_failed ? GGML_STATUS_FAILED : ggml_backend_rpc_graph_compute(backend, graph);
}

extern "C" void attach_card(const char * state_path) {
    card_state * state = map_state(state_path);
    load_cpu_backend();
    std::string endpoint = "127.0.0.1:" + std::to_string(state->port);
    // One connection for the life of the process keeps its allocations and releases in order.
    if (!state->port || !*new std::shared_ptr<rpc_dispatcher>(get_dispatcher(endpoint))) {
        return;
    }
    ggml_backend_reg_t reg = ggml_backend_rpc_add_server(endpoint.c_str());
    ggml_backend_dev_t device = ggml_backend_reg_dev_get(reg, 0);
    cards[device] = state;
    device->iface.supports_op = supports_op;
    device->iface.init_backend = [](ggml_backend_dev_t device, const char * params) {
        ggml_backend_t backend = ggml_backend_rpc_device_init(device, params);
        backend->iface.graph_compute = graph_compute;
        return backend;
    };
    ggml_backend_register(reg);
}
