// Flash attention on the CPU: the interface between ggml's side (hook.cpp) and the kernel (attention.cpp).
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace llamayard {

enum class CacheType { f16, q8_0 };

// Head sizes must be multiples of this, which is the widest vector.
constexpr int HEAD_SIZE_STEP = 16;

// Rows of contiguous values. The strides are in bytes, and one of zero repeats the data.
struct View {
    char *data;
    size_t row_stride, head_stride, slice_stride;

    __attribute__((always_inline)) char *at(size_t row, size_t head, size_t slice) const {
        return data + row * row_stride + head * head_stride + slice * slice_stride;
    }
};

// out = softmax(softcap(q·k × scale) + mask) · v. A slice is a set of tokens with its own keys.
struct Attention {
    int slices, tokens, heads, kv_heads, columns, k_size, v_size;
    // f32, with a row for each token.
    View q, out;
    View k, v;
    CacheType k_type, v_type;
    // Optional. f16, with a row of `columns` values for each token. All heads share it.
    View mask;
    // Optional. For each slice, the row of k and v that each column stands for, or -1 for none.
    const int32_t *kv_rows;
    // Optional. For each head, a score that takes part in the softmax and has no value.
    const float *sinks;
    // max_bias is ALiBi's. Zero switches it or soft-capping off.
    float scale, max_bias, softcap;
};

// One of the threads that compute an operation together.
struct Thread {
    int index, count;
    // Shared, and of `work_size` bytes for at least this many threads.
    void *work;
    void (*barrier)(void *pool);
    void *pool;
};

struct Kernel {
    size_t (*work_size)(const Attention &, int threads);
    // The result is the same, bit for bit, for any number of threads.
    void (*compute)(const Attention &, const Thread &);
};

// attention.cpp is compiled once for each instruction set, and -DKERNEL names the one that it defines.
extern const Kernel avx2, avx512, neon;

}  // namespace llamayard
