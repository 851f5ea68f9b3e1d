// The two matrix products of attention, over one block of keys.
//
// With few query rows, keys and values are read straight from the cache. With many, they are first
// converted to a panel of floats, so that the products run as in sgemm.
#pragma once

#include "simd.h"

namespace {

constexpr int CACHE_LINE = 64;

// A format reads the vector at `first + offset` of a row. `first` is a multiple of a power of two that
// is above the constant `offset`, so the vectors of one q8_0 block share their scale at compile time.
struct F16 {
    static constexpr size_t bytes(unsigned values) { return 2 * size_t(values); }
    static INLINE vec read(const char *row, unsigned first, unsigned offset) {
        return load_f16(row + bytes(first) + bytes(offset));
    }
};

struct Q8_0 {
    static constexpr size_t bytes(unsigned values) { return size_t(values / 32) * 34; }
    static INLINE vec read(const char *row, unsigned first, unsigned offset) {
        const char *block = row + bytes(first) + bytes(offset);
        return load_i8(block + sizeof(half) + first % 32 + offset % 32) * splat_f16(block);
    }
};

// One head's keys or values of a block, where they lie in the cache.
template <class Format> struct CacheRows {
    const char *const *rows;
    size_t head_offset;
    // For each row, as many bytes that will be read soon. Hardware cannot foresee a list of rows.
    const char *const *upcoming;

    INLINE vec read(int row, unsigned first, unsigned offset = 0) const {
        return Format::read(rows[row] + head_offset, first, offset);
    }
    INLINE void prefetch(int row, unsigned first, unsigned values) const {
        const size_t bytes = max<size_t>(1, Format::bytes(values));
        UNROLL for (size_t i = 0; i < bytes; i += CACHE_LINE) {
            __builtin_prefetch(upcoming[row] + Format::bytes(first) + i);
        }
    }
};

struct Matrix {
    float *data;
    size_t stride;

    INLINE float *operator[](size_t row) const { return data + row * stride; }
    INLINE Matrix from(size_t row) const { return {(*this)[row], stride}; }
    INLINE vec read(int row, unsigned first, unsigned offset = 0) const {
        return load((*this)[row] + first + offset);
    }
    INLINE void prefetch(int, unsigned, unsigned) const {}
};

// c = a × b, or c += a × b, for ROWS rows and WIDTH vectors of columns, which all stay in registers.
template <int ROWS, int WIDTH, class B>
INLINE void multiply_tile(Matrix c, Matrix a, const B &b, unsigned column, int depth, bool accumulate) {
    vec sums[ROWS][WIDTH];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int w = 0; w < WIDTH; w++) sums[r][w] = accumulate ? c.read(r, column, w * LANES) : vec{};
    }
    int i = 0;
    do {
        b.prefetch(i, column, WIDTH * LANES);
        // The shorter side is held in registers while the longer one passes.
        if constexpr (ROWS < WIDTH) {
            UNROLL for (int w = 0; w < WIDTH; w++) {
                vec values = b.read(i, column, w * LANES);
                UNROLL for (int r = 0; r < ROWS; r++) sums[r][w] += a[r][i] * values;
            }
        } else {
            UNROLL for (int r = 0; r < ROWS; r++) {
                UNROLL for (int w = 0; w < WIDTH; w++) sums[r][w] += a[r][i] * b.read(i, column, w * LANES);
            }
        }
    } while (++i < depth);
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int w = 0; w < WIDTH; w++) store(c[r] + column + w * LANES, sums[r][w]);
    }
}

template <int ROWS, class B>
__attribute__((noinline)) void multiply_rows(Matrix c, Matrix a, B b, int columns, int depth, bool accumulate) {
    constexpr int WIDTH = ROWS * 4 < REGISTERS ? 4 : 2;
    int column = 0;
    for (; column + WIDTH * LANES <= columns; column += WIDTH * LANES) {
        multiply_tile<ROWS, WIDTH>(c, a, b, column, depth, accumulate);
    }
    for (; column < columns; column += LANES) multiply_tile<ROWS, 1>(c, a, b, column, depth, accumulate);
}

// Calls `visit` with the first row and the constant size of each group. No group is left with one row.
template <int MOST, class Visit> INLINE void for_row_groups(int rows, Visit visit) {
    int row = 0;
    if constexpr (MOST == 6) {
        for (; rows - row >= 6 && rows - row != 7; row += 6) visit(row, std::integral_constant<int, 6>());
    }
    for (; rows - row >= 3 && rows - row != 4; row += 3) visit(row, std::integral_constant<int, 3>());
    for (; rows - row >= 2; row += 2) visit(row, std::integral_constant<int, 2>());
    if (row < rows) visit(row, std::integral_constant<int, 1>());
}

// `columns` is a multiple of LANES, and `depth` is at least 1.
template <class B> void multiply(Matrix c, Matrix a, B b, int rows, int columns, int depth, bool accumulate) {
    for_row_groups<6>(rows, [&](int row, auto size) {
        multiply_rows<size()>(c.from(row), a.from(row), b, columns, depth, accumulate);
    });
}

// Each of ROWS queries times four keys, for WIDTH vectors of the head from `first` on.
template <int ROWS, int WIDTH, class Keys>
INLINE void dot_step(vec (&sums)[ROWS][4], Matrix q, const Keys &keys, int key, unsigned first) {
    UNROLL for (int j = 0; j < 4; j++) keys.prefetch(key + j, first, WIDTH * LANES);
    UNROLL for (int w = 0; w < WIDTH; w++) {
        UNROLL for (int j = 0; j < 4; j++) {
            vec values = keys.read(key + j, first, w * LANES);
            UNROLL for (int r = 0; r < ROWS; r++) sums[r][j] += q.read(r, first, w * LANES) * values;
        }
    }
}

template <int ROWS, class Keys>
__attribute__((noinline)) void dot_rows(Matrix scores, Matrix q, Keys keys, int count, int size) {
    for (int key = 0; key < count; key += 4) {
        vec sums[ROWS][4] = {};
        int first = 0;
        for (; first + 32 <= size; first += 32) dot_step<ROWS, 32 / LANES>(sums, q, keys, key, first);
        for (; first < size; first += LANES) dot_step<ROWS, 1>(sums, q, keys, key, first);
        UNROLL for (int r = 0; r < ROWS; r++) store(scores[r] + key, sum_each(sums[r]));
    }
}

// scores = q × keysᵀ, for a multiple of four keys.
template <class Keys> void dot(Matrix scores, Matrix q, Keys keys, int rows, int count, int size) {
    for_row_groups<3>(rows, [&](int row, auto group) {
        dot_rows<group()>(scores.from(row), q.from(row), keys, count, size);
    });
}

template <class Rows> void convert(Matrix panel, Rows rows, int count, int size) {
    for (int row = 0; row < count; row++) {
        for (int first = 0; first < size; first += LANES) {
            rows.prefetch(row, first, LANES);
            store(panel[row] + first, rows.read(row, first));
        }
    }
}

// For a multiple of four rows.
template <class Rows> void convert_transposed(Matrix panel, Rows rows, int count, int size) {
    for (int row = 0; row < count; row += 4) {
        for (int first = 0; first < size; first += LANES) {
            vec values[4];
            UNROLL for (int j = 0; j < 4; j++) {
                rows.prefetch(row + j, first, LANES);
                values[j] = rows.read(row + j, first);
            }
            transpose(values);
            UNROLL for (int i = 0; i < LANES; i++) store(panel[first + i] + row, four(values[i % 4], i / 4 * 4));
        }
    }
}

}  // namespace
