// The parts of ggml's binary interface that the hook needs. ggml's own headers are not at hand when this
// library is built, and some of them are private.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace ggml_abi {

// ggml.h
constexpr int TYPE_F32 = 0, TYPE_F16 = 1, TYPE_Q8_0 = 8, TYPE_I32 = 26;

// The start of ggml_tensor, in ggml.h.
struct Tensor {
    int type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[16];
    int32_t flags;
    Tensor *src[10];
    Tensor *view_src;
    size_t view_offs;
    void *data;
};

// ggml_compute_params, in ggml-cpu/ggml-cpu-impl.h.
struct ComputeParams {
    int ith, nth;
    size_t wsize;
    void *wdata;
    void *threadpool;
    bool use_ref;
};

// ggml_backend_buffer_type, in ggml-backend-impl.h.
struct BufferType {
    void *iface[8];
    void *device;
    void *context;
};

// tensor_traits and extra_buffer_type, in ggml-cpu/traits.h. The order of the functions matters.
struct TensorTraits {
    virtual ~TensorTraits() = default;
    virtual bool work_size(int n_threads, const Tensor *op, size_t &size) = 0;
    virtual bool compute_forward(ComputeParams *params, Tensor *op) = 0;
};

struct ExtraBufferType {
    virtual ~ExtraBufferType() = default;
    virtual bool supports_op(void *device, const Tensor *op) = 0;
    virtual TensorTraits *get_tensor_traits(const Tensor *op) = 0;
};

}  // namespace ggml_abi
