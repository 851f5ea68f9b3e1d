// Offers the kernel to ggml. Before ggml's CPU backend computes an operation, it asks each of its extra
// buffer types whether that would rather do it, on ggml's own threads. This adds one that holds no buffers.
#include <string.h>

#include <atomic>
#include <vector>

#include "attention.h"
#include "ggml_abi.h"
#include "padded_cast.h"

using namespace ggml_abi;
using namespace llamayard;

namespace {

int flash_attention_op;
void (*ggml_barrier)(void *threadpool);
const Kernel *kernel;
std::atomic<uint64_t> served, declined;

View view_of(const Tensor *tensor) {
    return {(char *)tensor->data, tensor->nb[1], tensor->nb[2], tensor->ne[3] > 1 ? tensor->nb[3] : 0};
}

bool read_cache(const Tensor *tensor, CacheType &type) {
    type = tensor->type == TYPE_F16 ? CacheType::f16 : CacheType::q8_0;
    bool is_known =
        tensor->type == TYPE_F16 ? tensor->nb[0] == 2 : tensor->type == TYPE_Q8_0 && tensor->nb[0] == 34;
    return is_known && tensor->ne[0] > 0 && tensor->ne[0] % HEAD_SIZE_STEP == 0;
}

// False for whatever the kernel does not cover, which ggml then computes.
bool read_operation(const Tensor *op, Attention &a) {
    const Tensor *q = op->src[0], *k = op->src[1], *v = op->src[2];
    const Tensor *mask = op->src[3], *sinks = op->src[4], *kv_rows = op->src[5];
    const int64_t slices = q->ne[3], columns = kv_rows ? kv_rows->ne[0] : k->ne[1];
    const int64_t rows = slices * q->ne[1] * q->ne[2];
    const auto fits_slices = [&](const Tensor *tensor) {
        return tensor->ne[3] == 1 || tensor->ne[3] == slices;
    };

    if (q->type != TYPE_F32 || q->nb[0] != sizeof(float) || op->nb[0] != sizeof(float)) return false;
    if (!read_cache(k, a.k_type) || !read_cache(v, a.v_type) || !fits_slices(k) || !fits_slices(v))
        return false;
    if (k->ne[2] < 1 || k->ne[2] != v->ne[2] || q->ne[2] % k->ne[2]) return false;
    // Counts are ints.
    if (rows < 1 || rows > 1 << 26 || columns < 1 || columns > 1 << 26) return false;
    if (mask && (mask->type != TYPE_F16 || mask->ne[2] != 1 || !fits_slices(mask))) return false;
    if (mask && (mask->ne[0] < columns || mask->ne[1] < q->ne[1])) return false;
    if ((sinks && sinks->type != TYPE_F32) || (kv_rows && kv_rows->type != TYPE_I32)) return false;
    // An input that a later ggml may add.
    if (op->src[6]) return false;

    a.slices = slices, a.tokens = q->ne[1], a.heads = q->ne[2], a.kv_heads = k->ne[2], a.columns = columns;
    a.k_size = k->ne[0], a.v_size = v->ne[0];
    a.q = view_of(q), a.k = view_of(k), a.v = view_of(v);
    a.out = {(char *)op->data, op->nb[2], op->nb[1], op->nb[3]};
    a.mask = mask ? view_of(mask) : View{};
    a.kv_rows = kv_rows ? (const int32_t *)kv_rows->data : nullptr;
    a.sinks = sinks ? (const float *)sinks->data : nullptr;
    memcpy(&a.scale, &op->op_params[0], sizeof(float));
    memcpy(&a.max_bias, &op->op_params[1], sizeof(float));
    memcpy(&a.softcap, &op->op_params[2], sizeof(float));
    return true;
}

struct Traits final : TensorTraits {
    bool work_size(int threads, const Tensor *op, size_t &size) override {
        Attention a;
        if (!read_operation(op, a)) return false;
        size = kernel->work_size(a, threads);
        return true;
    }

    bool compute_forward(ComputeParams *params, Tensor *op) override {
        Attention a;
        const bool is_covered = read_operation(op, a);
        if (params->ith == 0) (is_covered ? served : declined).fetch_add(1, std::memory_order_relaxed);
        if (is_covered)
            kernel->compute(a, {params->ith, params->nth, params->wdata, ggml_barrier, params->threadpool});
        return is_covered;
    }
};

struct Hook final : ExtraBufferType {
    Traits traits;
    PaddedCast cast;

    bool supports_op(void *, const Tensor *) override { return false; }
    TensorTraits *get_tensor_traits(const Tensor *op) override {
        if (!kernel) return nullptr;
        if (op->op == flash_attention_op) return &traits;
        return cast.covers(op) ? &cast : nullptr;
    }
};

const Kernel *runnable(const char *name) {
#if defined(__aarch64__)
    return strcmp(name, "neon") ? nullptr : &neon;
#else
    // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return nullptr;
    if (!strcmp(name, "avx512")) return __builtin_cpu_supports("avx512f") ? &avx512 : nullptr;
    return strcmp(name, "avx2") ? nullptr : &avx2;
#endif
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Call it once. `extra_buffer_types` is ggml's own list.
EXPORT void attention_install(std::vector<BufferType *> *extra_buffer_types, void (*barrier)(void *),
                              void (*to_f16)(const float *, uint16_t *, int64_t), int attention_op,
                              int copy_op, int pad_op) {
    flash_attention_op = attention_op;
    ggml_barrier = barrier;
    // Never freed, since a thread may still compute while the process exits.
    Hook *hook = new Hook;
    hook->cast.copy_op = copy_op, hook->cast.pad_op = pad_op, hook->cast.to_f16 = to_f16;
    extra_buffer_types->push_back(new BufferType{{}, nullptr, static_cast<ExtraBufferType *>(hook)});
}

// Uses the kernel of this instruction set if the CPU has it, and else ggml's. No graph may be running.
EXPORT bool attention_select(const char *instruction_set) { return (kernel = runnable(instruction_set)); }

// How many operations the kernel has computed, and how many it has left to ggml.
EXPORT uint64_t attention_served() { return served; }
EXPORT uint64_t attention_declined() { return declined; }
