// For a model with no KV cache, such as an encoder, llama.cpp pads attention's keys and values to a multiple
// of 256 tokens, and ggml then casts them to f16 a value at a time. For a short input that takes longer than
// attention itself. This gives the same bits from ggml's vector conversion, and does not read the padding.
#pragma once

#include <string.h>

#include "ggml_abi.h"

namespace llamayard {

struct PaddedCast final : ggml_abi::TensorTraits {
    using Tensor = ggml_abi::Tensor;

    int copy_op, pad_op;
    void (*to_f16)(const float *from, uint16_t *to, int64_t count);

    // Whether it casts a view [size, tokens, heads] of a tensor [size, heads, tokens] that ends in padding.
    bool covers(const Tensor *op) const {
        if (op->op != copy_op || op->src[1] != op || op->type != ggml_abi::TYPE_F16) return false;
        const Tensor *view = op->src[0], *padded = view->view_src;
        if (!padded || padded->op != pad_op || view->type != ggml_abi::TYPE_F32) return false;
        // The others pad another side or axis, or wrap around.
        for (int i = 0; i < 16; i++)
            if (padded->op_params[i] && i != 5) return false;
        return view->data == padded->data && view->ne[3] == 1 && view->ne[0] == padded->ne[0] &&
               view->ne[1] == padded->ne[2] && view->ne[2] == padded->ne[1] && view->nb[0] == sizeof(float) &&
               view->nb[1] == padded->nb[2] && view->nb[2] == padded->nb[1];
    }

    bool work_size(int, const Tensor *, size_t &) override { return false; }

    bool compute_forward(ggml_abi::ComputeParams *params, Tensor *op) override {
        const Tensor *view = op->src[0];
        const int64_t padding = view->view_src->op_params[5], tokens = view->ne[1] - padding;
        const int64_t first = tokens * params->ith / params->nth;
        const int64_t end = tokens * (params->ith + 1) / params->nth;
        for (int64_t head = 0; head < view->ne[2]; head++) {
            const char *from = (const char *)view->data + head * view->nb[2];
            char *to = (char *)op->data + head * op->nb[2];
            for (int64_t token = first; token < end; token++)
                to_f16((const float *)(from + token * view->nb[1]), (uint16_t *)(to + token * op->nb[1]),
                       view->ne[0]);
            if (head % params->nth == params->ith) memset(to + tokens * op->nb[1], 0, padding * op->nb[1]);
        }
        return true;
    }
};

}  // namespace llamayard
