// Divides an operation into tasks, and lays out its work buffer.
#pragma once

#include "attention.h"
#include "mask.h"
#include "matmul.h"

namespace {

// The query rows that a task keeps in the L2 cache. They share the cost of converting each block.
constexpr int TASK_ROWS = 192;
// The tokens of a slice from which a batch may round otherwise than single tokens do, as in ggml.
constexpr int LARGE_BATCH = 64;
// A smaller batch always splits its keys, if the partial results fit in this. A large one splits them only
// until it has enough tasks.
constexpr size_t PARTIALS_BYTES = 16 << 20;
constexpr int ENOUGH_TASKS = 16;
// A split's first block cannot be prefetched, so none is shorter than this, and later ones grow.
constexpr int SHORTEST_SPLIT = 256, MOST_SPLITS = 48;
// This keeps the rows of a panel out of each other's cache sets.
constexpr int PANEL_PADDING = 16;

// A task takes one slice, a tile of its tokens, a range of KV heads and a split of the columns.
// Only the ranges of heads depend on the number of threads, and they do not change any sum's order.
struct Plan {
    // The query heads of one KV head.
    int group;
    int tile_tokens, tiles;
    int most_heads, head_ranges;
    int splits, split_starts[MOST_SPLITS + 1];
    int tasks;

    Plan(const llamayard::Attention &a, int threads) : group(a.heads / a.kv_heads) {
        tiles = divide_up(a.tokens, max(1, TASK_ROWS / group));
        tile_tokens = divide_up(a.tokens, tiles);
        // A cell's heads lie side by side, so a task that takes them all reads memory in order.
        most_heads = min(a.kv_heads, max(1, TASK_ROWS / (tile_tokens * group)));
        head_ranges = divide_up(a.kv_heads, most_heads);
        const size_t split_bytes = size_t(a.slices) * a.tokens * a.heads * a.v_size * sizeof(float);
        for (int shortest = SHORTEST_SPLIT;; shortest *= 2) {
            split(a.columns, shortest);
            const bool is_too_fine = a.tokens < LARGE_BATCH
                                         ? splits * split_bytes > PARTIALS_BYTES
                                         : splits / 2 * a.slices * tiles * head_ranges >= ENOUGH_TASKS;
            if (splits == 1 || !is_too_fine) break;
        }
        for (;; head_ranges++) {
            tasks = a.slices * tiles * splits * head_ranges;
            if (tasks % threads == 0 || tasks > 2 * threads || head_ranges == a.kv_heads) break;
        }
    }

  private:
    void split(int columns, int shortest) {
        splits = 0;
        for (int start = 0; start < columns;
             start += max(shortest, (1 << (31 - __builtin_clz(start | 1))) / 2)) {
            split_starts[splits++] = start;
        }
        split_starts[splits] = columns;
    }
};

// Hands out aligned parts of the work buffer. From address zero it measures the buffer.
struct Arena {
    uintptr_t next;

    template <class T> T *take(size_t count) {
        uintptr_t start = (next + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
        next = start + count * sizeof(T);
        return (T *)start;
    }
    Matrix matrix(size_t rows, size_t stride) { return {take<float>(rows * stride), stride}; }
};

// What the threads share.
struct Shared {
    int *next_task;
    // For each row of the output and each split: the unscaled values, the softmax's maximum, and its sum.
    Matrix partials;

    Shared(const llamayard::Attention &a, const Plan &plan, Arena &arena) {
        next_task = arena.take<int>(1);
        size_t rows = plan.splits > 1 ? size_t(a.slices) * a.tokens * a.heads * plan.splits : 0;
        partials = arena.matrix(rows, a.v_size + CACHE_LINE / sizeof(float));
    }
};

// What each thread has to itself. Query rows are in the order of KV head, token, and head of the group.
struct Scratch {
    Matrix q, out, scores, k_panel, v_panel;
    Sum *sums;
    float *maxima, *slopes;
    half *masks;
    uint64_t *run_words;

    Scratch(const llamayard::Attention &a, const Plan &plan, Arena &arena) {
        size_t head_rows = plan.tile_tokens * plan.group, rows = head_rows * plan.most_heads;
        q = arena.matrix(rows, a.k_size);
        out = arena.matrix(rows, a.v_size);
        sums = arena.take<Sum>(rows);
        scores = arena.matrix(head_rows, BLOCK);
        // The keys have served by the time that the values are converted.
        k_panel = {
            arena.take<float>(size_t(BLOCK + PANEL_PADDING) * (max(a.k_size, a.v_size) + PANEL_PADDING)),
            BLOCK + PANEL_PADDING};
        v_panel = {k_panel.data, size_t(a.v_size + PANEL_PADDING)};
        maxima = arena.take<float>(rows);
        slopes = arena.take<float>(a.heads);
        masks = arena.take<half>(plan.tile_tokens * BLOCK);
        run_words = arena.take<uint64_t>(Run::words_needed(a.columns));
    }
};

}  // namespace
