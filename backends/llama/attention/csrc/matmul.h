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
    static constexpr int ROW_STEP = 16;
    static constexpr size_t bytes(unsigned values) { return 2 * size_t(values); }
    static INLINE vec read(const char *row, unsigned first, unsigned offset) {
        return load_f16(row + bytes(first) + bytes(offset));
    }
};

struct Q8_0 {
    static constexpr int ROW_STEP = 32;
    static constexpr size_t bytes(unsigned values) { return size_t(values / 32) * 34; }
    static INLINE vec read(const char *row, unsigned first, unsigned offset) {
        const char *block = row + bytes(first) + bytes(offset);
        return load_i8(block + sizeof(half) + first % 32 + offset % 32) * splat_f16(block);
    }
};

// One head's keys or values of a block, where they lie in the cache.
template <class F> struct CacheRows {
    using Format = F;
    // The length of a row is a multiple of this.
    static constexpr int ROW_STEP = Format::ROW_STEP;
    const char *const *rows;
    size_t head_offset;
    // For each row, as many bytes that will be read soon. Hardware cannot foresee a list of rows.
    const char *const *upcoming;

    INLINE const char *at(int row) const { return rows[row] + head_offset; }
    INLINE vec read(int row, unsigned first, unsigned offset) const {
        return Format::read(at(row), first, offset);
    }
    INLINE void prefetch(int row, unsigned first, unsigned values) const {
        const size_t bytes = max<size_t>(1, Format::bytes(values));
        UNROLL for (size_t i = 0; i < bytes; i += CACHE_LINE) {
            __builtin_prefetch(upcoming[row] + Format::bytes(first) + i);
        }
    }
    INLINE void start_tile() const {}
};

struct Matrix {
    float *data;
    size_t stride;

    INLINE float *operator[](size_t row) const { return data + row * stride; }
    INLINE Matrix from(size_t row) const { return {(*this)[row], stride}; }
    INLINE vec read(int row, unsigned first, unsigned offset = 0) const {
        return load((*this)[row] + first + offset);
    }
};

// The vectors of columns in a tile of this many rows. Its sums and one side of the product fit in registers.
constexpr int tile_width(int rows) { return rows * 4 < REGISTERS ? 4 : 2; }

// Spreads the prefetching of the next block over the tiles of a product, which hide the wait for memory.
struct Prefetcher {
    const char *const *next, *const *end;
    size_t row_bytes;
    int per_tile;

    Prefetcher(const char *const *upcoming, int count, size_t row_bytes, int rows, int columns)
        : next(upcoming), end(upcoming + count), row_bytes(row_bytes),
          per_tile(divide_up(count, divide_up(rows, 6) * divide_up(columns, tile_width(6) * LANES))) {}

    INLINE void advance() {
        for (const char *const *stop = next + min<ptrdiff_t>(per_tile, end - next); next < stop; next++) {
            for (size_t i = 0; i < row_bytes; i += CACHE_LINE) __builtin_prefetch(*next + i, 0, 2);
        }
    }
};

// A block's keys or values as floats.
struct Panel : Matrix {
    static constexpr int ROW_STEP = LANES;
    Prefetcher &upcoming;

    INLINE void prefetch(int, unsigned, unsigned) const {}
    INLINE void start_tile() const { upcoming.advance(); }
};

// c = a × b, or c += a × b, for ROWS rows and WIDTH vectors of columns, which all stay in registers.
template <int ROWS, int WIDTH, class B>
INLINE void multiply_tile(Matrix c, Matrix a, const B &b, unsigned column, int depth, bool accumulate) {
    b.start_tile();
    vec sums[ROWS][WIDTH];
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int w = 0; w < WIDTH; w++)
            sums[r][w] = accumulate ? c.read(r, column, w * LANES) : vec{};
    }
    int i = 0;
    do {
        b.prefetch(i, column, WIDTH * LANES);
        // The shorter side is held in registers while the longer one passes.
        if constexpr (ROWS < WIDTH) {
            UNROLL for (int w = 0; w < WIDTH; w++) {
                vec values = b.read(i, column, w * LANES);
                UNROLL for (int r = 0; r < ROWS; r++)
                    sums[r][w] += a[r][i] * values;
            }
        } else {
            UNROLL for (int r = 0; r < ROWS; r++) {
                UNROLL for (int w = 0; w < WIDTH; w++)
                    sums[r][w] += a[r][i] * b.read(i, column, w * LANES);
            }
        }
    } while (++i < depth);
    UNROLL for (int r = 0; r < ROWS; r++) {
        UNROLL for (int w = 0; w < WIDTH; w++)
            store(c[r] + column + w * LANES, sums[r][w]);
    }
}

template <int ROWS, class B>
__attribute__((noinline)) void multiply_rows(Matrix c, Matrix a, const B &shared, int columns, int depth,
                                             bool accumulate) {
    // A copy can stay in registers.
    const B b = shared;
    constexpr int WIDTH = tile_width(ROWS);
    int column = 0;
    for (; column + WIDTH * LANES <= columns; column += WIDTH * LANES) {
        multiply_tile<ROWS, WIDTH>(c, a, b, column, depth, accumulate);
    }
    if constexpr (B::ROW_STEP < WIDTH * LANES) {
        for (; column < columns; column += LANES) multiply_tile<ROWS, 1>(c, a, b, column, depth, accumulate);
    }
}

// Calls `visit` with the first row and the constant size of each group. The last groups share their rows
// evenly, since a small one converts as much for less work.
template <int MOST, class Visit> INLINE void for_row_groups(int rows, Visit visit) {
    for (int row = 0, size; row < rows; row += size) {
        const int left = rows - row;
        size = MOST == 6 && (left == 6 || left > 8) ? 6 : left == 5 || left % 3 == 0 ? 3 : min(left, 4);
        switch (size) {
        case 1: visit(row, std::integral_constant<int, 1>()); break;
        case 2: visit(row, std::integral_constant<int, 2>()); break;
        case 3: visit(row, std::integral_constant<int, 3>()); break;
        case 4: visit(row, std::integral_constant<int, 4>()); break;
        default: visit(row, std::integral_constant<int, MOST>());
        }
    }
}

// `columns` is a multiple of LANES, and `depth` is at least 1.
template <class B>
void multiply(Matrix c, Matrix a, const B &b, int rows, int columns, int depth, bool accumulate) {
    for_row_groups<6>(rows, [&](int row, auto size) {
        multiply_rows<size()>(c.from(row), a.from(row), b, columns, depth, accumulate);
    });
}

// Each of ROWS queries times KEYS keys, for WIDTH vectors of the head from `first` on.
template <int ROWS, int KEYS, int WIDTH, class Keys>
INLINE void dot_step(vec (&sums)[ROWS * KEYS], Matrix q, const Keys &keys, int key, unsigned first) {
    UNROLL for (int j = 0; j < KEYS; j++)
        keys.prefetch(key + j, first, WIDTH * LANES);
    UNROLL for (int w = 0; w < WIDTH; w++) {
        UNROLL for (int j = 0; j < KEYS; j++) {
            vec values = keys.read(key + j, first, w * LANES);
            UNROLL for (int r = 0; r < ROWS; r++)
                sums[r * KEYS + j] += q.read(r, first, w * LANES) * values;
        }
    }
}

template <int ROWS, class Keys>
__attribute__((noinline)) void dot_rows(Matrix scores, Matrix q, const Keys &shared, int count, int size) {
    const Keys keys = shared;
    constexpr int KEYS = tile_width(ROWS);
    for (int key = 0; key < count; key += KEYS) {
        vec sums[ROWS * KEYS] = {};
        int first = 0;
        for (; first + 32 <= size; first += 32) dot_step<ROWS, KEYS, 32 / LANES>(sums, q, keys, key, first);
        if constexpr (Keys::ROW_STEP < 32) {
            for (; first < size; first += LANES) dot_step<ROWS, KEYS, 1>(sums, q, keys, key, first);
        }
        vec4 totals[ROWS * KEYS / 4];
        UNROLL for (int i = 0; i < ROWS * KEYS; i += 4)
            totals[i / 4] = sum_each(sums + i);
        UNROLL for (int r = 0; r < ROWS; r++)
            memcpy(scores[r] + key, (float *)totals + r * KEYS, KEYS * sizeof(float));
    }
}

// scores = q × keysᵀ, for a multiple of four keys.
template <class Keys> void dot(Matrix scores, Matrix q, const Keys &keys, int rows, int count, int size) {
    for_row_groups<4>(rows, [&](int row, auto group) {
        dot_rows<group()>(scores.from(row), q.from(row), keys, count, size);
    });
}

template <class Rows> __attribute__((noinline)) void convert(Matrix panel, Rows rows, int count, int size) {
    for (int row = 0; row < count; row++) {
        const char *from = rows.at(row);
        for (int first = 0; first < size; first += Rows::ROW_STEP) {
            UNROLL for (int i = 0; i < Rows::ROW_STEP; i += LANES)
                store(panel[row] + first + i, Rows::Format::read(from, first, i));
        }
    }
}

// For a multiple of four rows.
template <class Rows>
__attribute__((noinline)) void convert_transposed(Matrix panel, Rows rows, int count, int size) {
    for (int row = 0; row < count; row += 4) {
        const char *const from[] = {rows.at(row), rows.at(row + 1), rows.at(row + 2), rows.at(row + 3)};
        for (int first = 0; first < size; first += LANES) {
            vec values[4];
            UNROLL for (int j = 0; j < 4; j++)
                values[j] = Rows::Format::read(from[j], first, 0);
            transpose(values);
            UNROLL for (int i = 0; i < LANES; i++)
                store(panel[first + i] + row, four(values[i % 4], i / 4 * 4));
        }
    }
}

}  // namespace
