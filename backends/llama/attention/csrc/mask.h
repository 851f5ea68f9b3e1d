// Reads the mask, to find the tokens that share their keys, and the keys that they need.
//
// A batch of several sequences has one mask over the cells of them all, and those cells may be interleaved.
// Skipping masked blocks would not help there, so blocks are made of the visible columns alone.
#pragma once

#include "attention.h"
#include "simd.h"

namespace {

constexpr int BLOCK = 64;
constexpr int WORD = 64;

// Up to BLOCK columns, and their rows in the cache. The first row also pads them to a whole vector.
struct Block {
    int count;
    // Whether any token's mask is other than zero here.
    bool is_masked;
    int columns[BLOCK];
    const char *keys[BLOCK], *values[BLOCK];
};

// Consecutive tokens of a slice that see nearly the same keys within a range of columns.
class Run {
  public:
    static size_t words_needed(int columns) { return 4 * size_t(divide_up(columns, WORD)); }

    // Takes tokens from `first` on for as long as computing them together wastes little.
    Run(const llamayard::Attention &a, int slice, int first, int limit, int begin, int end, uint64_t *work)
        : a(a), slice(slice), begin(begin), end(end), words(divide_up(end - begin, WORD)), unmasked(work),
          seen(work + words) {
        uint64_t *its_zeros = work + 2 * words, *its_seen = work + 3 * words;
        int total = scan(first, unmasked, seen);
        for (tokens = 1; first + tokens < limit; tokens++) {
            int visible = scan(first + tokens, its_zeros, its_seen), fresh = 0;
            for (int w = 0; w < words; w++) fresh += __builtin_popcountll(its_seen[w] & ~seen[w]);
            // The scores that would be computed only to be masked. A causal window adds two for each token.
            int64_t waste = int64_t(fresh) * tokens + (total + fresh - visible);
            if (waste > visible / 2 + 2 * tokens + 16) break;
            total += fresh;
            for (int w = 0; w < words; w++) unmasked[w] &= its_zeros[w], seen[w] |= its_seen[w];
        }
    }

    // Fills a block with the next columns, or with none at the end.
    void next(Block &block, int size) {
        const int32_t *kv_rows = a.kv_rows ? a.kv_rows + size_t(slice) * a.columns : nullptr;
        const char *keys = a.k.at(0, 0, slice), *values = a.v.at(0, 0, slice);
        const size_t k_stride = a.k.row_stride, v_stride = a.v.row_stride;
        int count = 0;
        block.is_masked = false;
        while (count < size && cursor < words) {
            uint64_t bits = seen[cursor];
            const int base = begin + cursor * WORD;
            for (; bits && count < size; bits &= bits - 1) {
                int column = base + __builtin_ctzll(bits), row = kv_rows ? kv_rows[column] : column;
                if (row < 0) continue;
                block.columns[count] = column;
                block.keys[count] = keys + row * k_stride;
                block.values[count++] = values + row * v_stride;
            }
            block.is_masked |= ((seen[cursor] ^ bits) & ~unmasked[cursor]) != 0;
            seen[cursor] = bits;
            cursor += !bits;
        }
        block.count = count;
        for (int i = count; i % LANES; i++) {
            block.keys[i] = block.keys[0], block.values[i] = block.values[0];
        }
    }

    int tokens;

  private:
    // Sets a bit for each column where the token's mask is zero, and for each that it sees, and counts those.
    int scan(int token, uint64_t *zeros, uint64_t *visible) const {
        const half *mask = a.mask.data ? (const half *)a.mask.at(token, 0, slice) : nullptr;
        int count = 0;
        for (int w = 0, column = begin; w < words; w++, column += WORD) {
            uint64_t zero = 0, shown = 0;
            if (mask && column + WORD <= end) {
                const half *low = mask + column, *high = low + 32;
                zero = equal_bits(low, 0) | uint64_t(equal_bits(high, 0)) << 32;
                shown = ~(equal_bits(low, HALF_MINUS_INFINITY) |
                          uint64_t(equal_bits(high, HALF_MINUS_INFINITY)) << 32);
            } else if (mask) {
                for (int i = 0; column + i < end; i++) {
                    zero |= uint64_t(mask[column + i] == 0) << i;
                    shown |= uint64_t(mask[column + i] != HALF_MINUS_INFINITY) << i;
                }
            } else {
                zero = shown = ~uint64_t(0) >> max(0, column + WORD - end);
            }
            zeros[w] = zero, visible[w] = shown;
            count += __builtin_popcountll(shown);
        }
        return count;
    }

    const llamayard::Attention &a;
    const int slice, begin, end, words;
    // The columns whose mask is zero for every token, and those that any token sees.
    uint64_t *const unmasked, *const seen;
    int cursor = 0;
};

// Copies a token's mask for the block's columns, and hides the padding. Returns whether it sees any.
INLINE bool gather_mask(half *to, const half *mask, const Block &block) {
    half differs = 0;
    int i = 0;
    for (; i < block.count; i++) differs |= (to[i] = mask[block.columns[i]]) ^ HALF_MINUS_INFINITY;
    for (; i % LANES; i++) to[i] = HALF_MINUS_INFINITY;
    return differs;
}

}  // namespace
