// Divides an operation into tasks, and lays out its work buffer.
#pragma once

#include "attention.h"
#include "mask.h"
#include "matmul.h"

namespace {

// The query rows that a task keeps in the L2 cache. Converting a block of keys costs as much as three rows.
constexpr int TASK_ROWS = 192;
// A batch with fewer tasks than this also splits its keys. A part has at least SPLIT_COLUMNS, since its
// first block cannot be prefetched.
constexpr int ENOUGH_TASKS = 16, SPLIT_COLUMNS = 512;
// This keeps the rows of a panel out of each other's cache sets.
constexpr int PANEL_PADDING = 16;

// A task takes one slice, a tile of its tokens, a range of KV heads and a split of the columns.
// Only the ranges of heads depend on the number of threads, and they do not change any sum's order.
struct Plan {
    // The query heads of one KV head.
    int group;
    int tile_tokens, tiles;
    int most_heads, head_ranges;
    int split_columns, splits;
    int tasks;

    Plan(const llamayard::Attention &a, int threads) : group(a.heads / a.kv_heads) {
        tiles = divide_up(a.tokens, max(1, TASK_ROWS / group));
        tile_tokens = divide_up(a.tokens, tiles);
        // A cell's heads lie side by side, so a task that takes them all reads memory in order.
        most_heads = min(a.kv_heads, max(1, TASK_ROWS / (tile_tokens * group)));
        head_ranges = divide_up(a.kv_heads, most_heads);
        splits = 1;
        while (splits * a.slices * tiles * head_ranges < ENOUGH_TASKS &&
               2 * splits * SPLIT_COLUMNS <= a.columns) {
            splits *= 2;
        }
        split_columns = divide_up(a.columns, splits * WORD) * WORD;
        splits = divide_up(a.columns, split_columns);
        for (;; head_ranges++) {
            tasks = a.slices * tiles * splits * head_ranges;
            if (tasks % threads == 0 || tasks >= 3 * threads || head_ranges == a.kv_heads) break;
        }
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
    Matrix q, out, sums, scores, k_panel, v_panel;
    float *maxima, *slopes;
    half *masks;
    uint64_t *run_words;

    Scratch(const llamayard::Attention &a, const Plan &plan, Arena &arena) {
        size_t head_rows = plan.tile_tokens * plan.group, rows = head_rows * plan.most_heads;
        q = arena.matrix(rows, a.k_size);
        out = arena.matrix(rows, a.v_size);
        sums = arena.matrix(rows, LANES);
        scores = arena.matrix(head_rows, BLOCK);
        // The keys have served by the time that the values are converted.
        k_panel = {
            arena.take<float>(size_t(BLOCK + PANEL_PADDING) * (max(a.k_size, a.v_size) + PANEL_PADDING)),
            BLOCK + PANEL_PADDING};
        v_panel = {k_panel.data, size_t(a.v_size + PANEL_PADDING)};
        maxima = arena.take<float>(rows);
        slopes = arena.take<float>(a.heads);
        masks = arena.take<half>(plan.tile_tokens * BLOCK);
        run_words = arena.take<uint64_t>(Run::words_needed(plan.split_columns));
    }
};

}  // namespace
