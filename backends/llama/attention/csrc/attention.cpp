// Attention with an online softmax. Each key is read once for all the query rows that share it.
// Scores are kept in units of log2, so that the softmax needs only powers of two.
//
// In a batch of fewer than LARGE_BATCH tokens, a token gets the same bits as it does alone, so drafts and
// cache hits do not change a reply. For that, keys are summed in the order of their columns, splits start at
// fixed columns, and the running maximum only ever scales a row by a power of two.
#include "attention.h"

#include "mask.h"
#include "matmul.h"
#include "plan.h"
#include "simd.h"

using llamayard::Attention;
using llamayard::CacheType;

namespace {

constexpr float LOG2_E = 1.44269504089f;
constexpr float MINUS_INFINITY = -__builtin_inff();
// The maximum of a row that has seen no key. It is finite, so that subtracting it gives no NaN.
constexpr float NO_SCORE = -1e30f;
// A row is rescaled only when a score exceeds its maximum by this much, which is rare after the first block.
constexpr float RESCALE_MARGIN = 8;
// From this many query rows on, converting a block to a panel pays.
constexpr int PANEL_ROWS = 16;
// With fewer, blocks are this short, so that prefetched keys stay in the nearest cache until they are read.
constexpr int SHORT_BLOCK = 16;

template <class Use> INLINE void with_format(CacheType type, Use use) {
    type == CacheType::f16 ? use(F16()) : use(Q8_0());
}

// Writes one row of the output from its parts, each of which has its own maximum and sum.
template <class Part>
INLINE void finish_row(const Attention &a, int slice, int token, int head, int parts, Part part) {
    const float sink = a.sinks ? a.sinks[head] * LOG2_E : NO_SCORE;
    float most = next_even(sink), weights[MOST_SPLITS];
    for (int i = 0; i < parts; i++) most = max(most, part(i).maximum);
    float total = a.sinks ? exp2(sink, most) : 0;
    for (int i = 0; i < parts; i++) {
        weights[i] = part(i).maximum == most ? 1 : exp2(part(i).maximum - most);
        total += weights[i] * part(i).sum;
    }
    const float inverse = total == 0 ? 0 : 1 / total;
    float *out = (float *)a.out.at(token, head, slice);
    for (int d = 0; d < a.v_size; d += LANES) {
        vec sum = {};
        for (int i = 0; i < parts; i++) sum += weights[i] * load(part(i).values + d);
        store(out + d, sum * inverse);
    }
}

struct Partial {
    const float *values;
    float maximum, sum;
};

class Task {
  public:
    Task(const Attention &a, const Plan &plan, const Shared &shared, const Scratch &scratch, int index)
        : a(a), plan(plan), shared(shared), s(scratch) {
        int range = index % plan.head_ranges;
        first_head = range * a.kv_heads / plan.head_ranges;
        heads = (range + 1) * a.kv_heads / plan.head_ranges - first_head;
        index /= plan.head_ranges;
        slice = index % a.slices;
        index /= a.slices;
        // Later tokens see more keys, later splits are longer, and the longest tasks should start first.
        tile = plan.tiles - 1 - index % plan.tiles;
        split = plan.splits - 1 - index / plan.tiles;
    }

    void compute() {
        const int begin = plan.split_starts[split], end = plan.split_starts[split + 1];
        const int limit = min(a.tokens, (tile + 1) * plan.tile_tokens);
        for (first_token = tile * plan.tile_tokens; first_token < limit; first_token += tokens) {
            Run run(a, slice, first_token, limit, begin, end, s.run_words);
            tokens = run.tokens;
            start_rows();
            Block blocks[2];
            const int size = tokens * plan.group >= PANEL_ROWS ? BLOCK : SHORT_BLOCK;
            run.next(blocks[0], size);
            for (int i = 0; blocks[i].count; i ^= 1) {
                run.next(blocks[i ^ 1], size);
                attend(blocks[i], blocks[i ^ 1].count ? blocks[i ^ 1] : blocks[i]);
            }
            finish_rows();
        }
    }

  private:
    template <class Visit> INLINE void for_rows(Visit visit) const {
        for (int h = first_head, row = 0; h < first_head + heads; h++) {
            for (int token = first_token; token < first_token + tokens; token++) {
                for (int g = 0; g < plan.group; g++) visit(row++, token, h * plan.group + g);
            }
        }
    }

    void start_rows() const {
        // Soft-capping takes tanh(x) from 2^(2x log2 e).
        const float scale = a.scale * LOG2_E * (a.softcap ? 2 / a.softcap : 1);
        for_rows([&](int row, int token, int head) {
            const float *q = (const float *)a.q.at(token, head, slice);
            for (int d = 0; d < a.k_size; d += LANES) store(s.q[row] + d, load(q + d) * scale);
            s.maxima[row] = NO_SCORE;
        });
        const size_t rows = size_t(heads) * tokens * plan.group;
        memset(s.out.data, 0, rows * a.v_size * sizeof(float));
        memset(s.sums, 0, rows * sizeof(Sum));
    }

    void finish_rows() const {
        for_rows([&](int row, int token, int head) {
            const Partial own = {s.out[row], s.maxima[row], s.sums[row].total()};
            if (plan.splits == 1) return finish_row(a, slice, token, head, 1, [&](int) { return own; });
            float *to =
                shared.partials[((size_t(slice) * a.tokens + token) * a.heads + head) * plan.splits + split];
            for (int d = 0; d < a.v_size; d += LANES) store(to + d, load(own.values + d));
            to[a.v_size] = own.maximum, to[a.v_size + 1] = own.sum;
        });
    }

    void attend(const Block &block, const Block &next) const {
        // The tokens before a causal mask's diagonal, or past a window, see nothing here.
        int first = 0, last = tokens - 1;
        if (block.is_masked) {
            first = tokens, last = -1;
            for (int t = 0; t < tokens; t++) {
                const half *mask = (const half *)a.mask.at(first_token + t, 0, slice);
                if (gather_mask(s.masks + t * BLOCK, mask, block)) first = min(first, t), last = t;
            }
        }
        const int rows = (last + 1 - first) * plan.group, padded = divide_up(block.count, LANES) * LANES;
        int ahead_row = 0, ahead_head = 0;
        for (int h = 0; h < heads && rows > 0; h++) {
            const int head = first_head + h, row = (h * tokens + first) * plan.group;
            // While each head takes its turn, the next block is prefetched in the order of memory.
            const char *next_keys[BLOCK], *next_values[BLOCK];
            for (int i = 0; i < padded; i++) {
                next_keys[i] = next.keys[ahead_row] + (first_head + ahead_head) * a.k.head_stride;
                next_values[i] = next.values[ahead_row] + (first_head + ahead_head) * a.v.head_stride;
                if (++ahead_head == heads) ahead_head = 0, ahead_row += ahead_row + 1 < next.count;
            }
            with_format(a.k_type, [&](auto format) {
                CacheRows<decltype(format)> keys = {block.keys, head * a.k.head_stride, next_keys};
                // A panel sums each score in another order.
                if (rows < PANEL_ROWS || a.tokens < LARGE_BATCH) {
                    return dot(s.scores, s.q.from(row), keys, rows, padded, a.k_size);
                }
                convert_transposed(s.k_panel, keys, padded, a.k_size);
                Prefetcher upcoming(next_keys, padded, format.bytes(a.k_size), rows, padded);
                multiply(s.scores, s.q.from(row), Panel{s.k_panel, upcoming}, rows, padded, a.k_size, false);
            });
            for (int t = first, r = 0; t <= last; t++) {
                for (int g = 0; g < plan.group; g++, r++) {
                    float *scores = s.scores[r];
                    if (a.softcap) cap(scores, padded);
                    if (block.is_masked) {
                        add_mask(scores, s.masks + t * BLOCK, s.slopes[head * plan.group + g], padded);
                    } else if (block.count < padded) {
                        for (int i = block.count; i < padded; i++) scores[i] = MINUS_INFINITY;
                    }
                    exponentiate(scores, row + r, padded);
                }
            }
            with_format(a.v_type, [&](auto format) {
                CacheRows<decltype(format)> values = {block.values, head * a.v.head_stride, next_values};
                if (rows < PANEL_ROWS) {
                    return multiply(s.out.from(row), s.scores, values, rows, a.v_size, block.count, true);
                }
                convert(s.v_panel, values, block.count, a.v_size);
                Prefetcher upcoming(next_values, padded, format.bytes(a.v_size), rows, a.v_size);
                multiply(s.out.from(row), s.scores, Panel{s.v_panel, upcoming}, rows, a.v_size, block.count,
                         true);
            });
        }
    }

    INLINE void cap(float *scores, int count) const {
        const float limit = a.softcap * LOG2_E;
        for (int i = 0; i < count; i += LANES) {
            // Beyond 40, tanh is 1 to a float. This order of operands lets a NaN through.
            vec power = exp2(-max(splat(-40), -load(scores + i)));
            store(scores + i, limit * (power - 1) / (power + 1));
        }
    }

    static INLINE void add_mask(float *scores, const half *mask, float slope, int count) {
        for (int i = 0; i < count; i += LANES) {
            // A hidden key must not count even if its score is NaN.
            vec bias = load_f16(mask + i);
            ivec is_hidden = bias == MINUS_INFINITY;
            store(scores + i,
                  ((ivec)(load(scores + i) + slope * bias) & ~is_hidden) | ((ivec)bias & is_hidden));
        }
    }

    // Turns a row's scores into weights, relative to its running maximum.
    INLINE void exponentiate(float *scores, int row, int count) const {
        vec most = load(scores);
        Sum sum = s.sums[row];
        for (int i = LANES; i < count; i += LANES) most = max(most, load(scores + i));
        float maximum = s.maxima[row];
        if (any_greater(most, splat(maximum + RESCALE_MARGIN))) {
            const float raised = next_even(max_lane(most));
            if (maximum != NO_SCORE) {
                const float factor = exp2(maximum - raised);
                sum.lanes *= double(factor);
                for (int d = 0; d < a.v_size; d += LANES)
                    store(s.out[row] + d, load(s.out[row] + d) * factor);
            }
            s.maxima[row] = maximum = raised;
        }
        for (int i = 0; i < count; i += LANES) {
            vec weights = exp2(load(scores + i), maximum);
            store(scores + i, weights);
            sum.add(weights);
        }
        s.sums[row] = sum;
    }

    const Attention &a;
    const Plan &plan;
    const Shared &shared;
    const Scratch &s;
    int slice, tile, split, first_head, heads;
    // The run in hand.
    int first_token = 0, tokens = 0;
};

// What each head multiplies the mask by: ALiBi's slopes, in the order that ggml gives them.
void set_slopes(const Attention &a, float *slopes) {
    const int power_of_two = 1 << (31 - __builtin_clz(a.heads));
    for (int head = 0; head < a.heads; head++) {
        float steps = head < power_of_two ? head + 1 : head - power_of_two + 0.5f;
        slopes[head] = a.max_bias > 0 ? LOG2_E * exp2(-a.max_bias * steps / power_of_two) : LOG2_E;
    }
}

void merge_splits(const Attention &a, const Plan &plan, const Shared &shared,
                  const llamayard::Thread &thread) {
    const int64_t rows = int64_t(a.slices) * a.tokens * a.heads;
    for (int row = rows * thread.index / thread.count; row < rows * (thread.index + 1) / thread.count;
         row++) {
        const int token = row / a.heads;
        finish_row(a, token / a.tokens, token % a.tokens, row % a.heads, plan.splits, [&](int split) {
            const float *values = shared.partials[size_t(row) * plan.splits + split];
            return Partial{values, values[a.v_size], values[a.v_size + 1]};
        });
    }
}

size_t scratch_bytes(const Attention &a, const Plan &plan) {
    Arena arena = {0};
    Scratch(a, plan, arena);
    return uintptr_t(arena.take<char>(0));
}

size_t work_size(const Attention &a, int threads) {
    const Plan plan(a, threads);
    Arena arena = {0};
    Shared(a, plan, arena);
    arena.take<char>(threads * scratch_bytes(a, plan));
    // The buffer may start anywhere in a cache line.
    return arena.next + CACHE_LINE;
}

void compute(const Attention &a, const llamayard::Thread &thread) {
    const Plan plan(a, thread.count);
    Arena arena = {uintptr_t(thread.work)};
    const Shared shared(a, plan, arena);
    arena.take<char>(thread.index * scratch_bytes(a, plan));
    const Scratch scratch(a, plan, arena);
    set_slopes(a, scratch.slopes);

    // Each thread starts with the task of its own number. Any others go to whichever thread is free.
    const bool has_queue = plan.tasks > thread.count;
    if (has_queue) {
        if (thread.index == 0) *shared.next_task = thread.count;
        thread.barrier(thread.pool);
    }
    for (int index = thread.index; index < plan.tasks;) {
        Task(a, plan, shared, scratch, index).compute();
        index = has_queue ? __atomic_fetch_add(shared.next_task, 1, __ATOMIC_RELAXED) : plan.tasks;
    }
    if (plan.splits > 1) {
        thread.barrier(thread.pool);
        merge_splits(a, plan, shared, thread);
    }
}

}  // namespace

const llamayard::Kernel llamayard::KERNEL = {work_size, compute};
