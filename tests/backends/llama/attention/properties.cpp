// Compares the kernel with a float64 reference on seeded cases. It needs no ggml, so it also runs under qemu.
// Usage: properties FIRST_SEED COUNT
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "attention.h"

using namespace llamayard;

constexpr double TOLERANCE = 2e-5;
constexpr uint16_t HIDDEN = 0xfc00, NOT_A_NUMBER = 0x7e00;

uint64_t state;
int below(int limit) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}
float uniform() { return below(1 << 20) / float(1 << 19) - 1; }
int pick(std::initializer_list<int> choices) { return choices.begin()[below(choices.size())]; }

// A half below 2^exponent in size, and its exact value. One in eight is much smaller, down to denormals.
uint16_t random_half(int exponent) {
    return below(2) << 15 | (below(8) ? 14 + exponent - below(2) : below(14 + exponent)) << 10 | below(1024);
}
double value_of(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent ? (1024 + fraction) * double(1 << exponent) : fraction * 2.0;
    return (bits >> 15 ? -size : size) / (1 << 25);
}

// Each buffer has its exact size, so that the address sanitizer sees any access outside it.
struct Cache {
    std::vector<char> bytes;
    std::vector<double> values;
    View view;

    Cache(CacheType type, int size, int heads, int cells, int slices, const std::vector<char> &is_used) {
        size_t row = type == CacheType::f16 ? size * 2 : size / 32 * 34;
        bytes.resize(row * heads * cells * slices), values.resize(size_t(size) * heads * cells * slices);
        view = {bytes.data(), row * heads, row, slices > 1 ? row * heads * cells : 0};
        char *to = bytes.data();
        uint16_t half = 0;
        for (size_t i = 0; i < values.size(); i++) {
            if (type == CacheType::f16 || i % 32 == 0) {
                // A cell that no token sees may hold anything.
                half =
                    is_used[i / size / heads] ? random_half(type == CacheType::f16 ? 0 : -7) : NOT_A_NUMBER;
                memcpy(to, &half, 2), to += 2;
            }
            values[i] = value_of(half) * (type == CacheType::f16 ? 1 : int8_t(*to++ = below(256) - 128));
        }
    }
};

enum MaskKind { NONE, CAUSAL, WINDOW, INTERLEAVED, SHARED_PREFIX, SPARSE, BIASED, MASK_KINDS };

std::vector<uint16_t> make_mask(MaskKind kind, const Attention &a) {
    std::vector<uint16_t> mask;
    for (int slice = 0; slice < a.slices; slice++) {
        int used = a.columns - below(std::min(a.columns, 256)), window = 1 + below(200);
        int sequences = 2 + below(6), prefix = kind == SHARED_PREFIX ? below(used) : 0, odds = pick({2, 30});
        for (int token = 0; token < a.tokens; token++) {
            int position = used - a.tokens + token, sequence = token * sequences / a.tokens;
            bool is_blind = kind == SPARSE && !below(5);
            for (int column = 0; column < a.columns; column++) {
                bool seen = kind == NONE || column <= position;
                if (kind == WINDOW) seen &= column > position - window;
                if (kind == INTERLEAVED || kind == SHARED_PREFIX)
                    seen &= column < prefix || column % sequences == sequence;
                if (kind == SPARSE) seen = !is_blind && !below(odds);
                mask.push_back(!seen ? HIDDEN : kind == BIASED && below(4) ? random_half(2) : 0);
            }
        }
    }
    return mask;
}

struct Member {
    const Attention *attention;
    Thread thread;
};

std::vector<float> compute(Attention a, int threads) {
    std::vector<float> out(size_t(a.slices) * a.tokens * a.heads * a.v_size, NAN);
    size_t row = a.v_size * sizeof(float);
    a.out = {(char *)out.data(), row * a.heads, row, row * a.heads * a.tokens};
    // ggml may plan for more threads than it gets, and its buffer is neither aligned nor cleared.
    int offset = below(64);
    std::vector<char> work(offset + KERNEL.work_size(a, threads + below(2)), -1);
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, nullptr, threads);
    auto wait = [](void *pool) { pthread_barrier_wait((pthread_barrier_t *)pool); };
    auto run = [](void *member) -> void * {
        KERNEL.compute(*((Member *)member)->attention, ((Member *)member)->thread);
        return nullptr;
    };
    Member members[32];
    pthread_t ids[32];
    for (int i = 0; i < threads; i++) {
        members[i] = {&a, {i, threads, work.data() + offset, wait, &barrier}};
        if (pthread_create(&ids[i], nullptr, run, &members[i])) abort();
    }
    for (int i = 0; i < threads; i++) pthread_join(ids[i], nullptr);
    pthread_barrier_destroy(&barrier);
    return out;
}

// Whether one token, computed alone, gets the bits that it has in the batch's output.
bool is_same_alone(Attention a, int slice, int token, const std::vector<float> &batch) {
    const size_t size = size_t(a.heads) * a.v_size, start = (size_t(slice) * a.tokens + token) * size;
    a.q.data = a.q.at(token, 0, slice), a.k.data = a.k.at(0, 0, slice), a.v.data = a.v.at(0, 0, slice);
    if (a.kv_rows) a.kv_rows += slice * a.columns;
    if (a.mask.data) {
        a.mask.data = a.mask.at(token, 0, slice);
        // Alone, it would have fewer columns.
        while (a.columns > 1 && ((uint16_t *)a.mask.data)[a.columns - 1] == HIDDEN) a.columns--;
    }
    a.slices = a.tokens = 1;
    const std::vector<float> alone = compute(a, 1);
    // Weights below 2^-64 of the running maximum are dropped, which shows only where all else is zero.
    const auto is_same = [](float x, float y) { return std::abs(x - y) < 1e-15; };
    return std::equal(alone.begin(), alone.end(), batch.begin() + start, is_same);
}

double slope_of(const Attention &a, int head) {
    int n = 1 << int(std::log2(a.heads));
    double first = std::pow(2, -double(a.max_bias) / n), second = std::pow(2, -double(a.max_bias) / 2 / n);
    return head < n ? std::pow(first, head + 1) : std::pow(second, 2 * (head - n) + 1);
}

Attention random_shape() {
    Attention a = {};
    do {
        a.slices = pick({1, 1, 2, 5}), a.tokens = pick({1, 1, 2 + below(6), 8 + below(30), 60 + below(200)});
        a.kv_heads = pick({1, 2, 3, 8}), a.heads = a.kv_heads * pick({1, 1, 2, 3, 4, 5, 7, 8, 16, 200});
        a.columns = pick({1 + below(70), 256, 257 + below(600), 1024 + below(2000), 8448});
        a.k_size = pick({16, 32, 48, 64, 64, 80, 96, 112, 128, 192, 256, 576});
        a.v_size = below(4) ? a.k_size : pick({32, 128, 512});
    } while (double(a.slices) * (a.tokens * a.heads + 16 * a.kv_heads) * a.columns * (a.k_size + a.v_size) >
             2e7);
    a.k_type = a.k_size % 32 || below(2) ? CacheType::f16 : CacheType::q8_0;
    a.v_type = a.v_size % 32 || below(2) ? CacheType::f16 : CacheType::q8_0;
    // The large scale gives scores in the hundreds, which move the running maximum often.
    a.scale = pick({1, 4, 4, 200}) / std::sqrt(a.k_size);
    a.softcap = pick({0, 0, 0, 2, 50});
    return a;
}

// The largest error of one case, as a share of what is allowed.
double try_case(int seed) {
    state = seed * 0x9e3779b97f4a7c15;
    Attention a = random_shape();
    const MaskKind kind = MaskKind(below(MASK_KINDS));
    std::vector<uint16_t> mask = make_mask(kind, a);
    if (kind != NONE) a.mask = {(char *)mask.data(), 2ul * a.columns, 0, 2ul * a.columns * a.tokens};
    if (kind == BIASED) a.max_bias = pick({0, 8});

    const bool has_rows = kind != NONE && below(2);
    const int cells = has_rows ? a.columns + below(50) : a.columns, kv_slices = has_rows ? 1 : a.slices;
    std::vector<int32_t> rows(a.slices * a.columns);
    for (size_t i = 0; i < rows.size(); i++) rows[i] = !has_rows ? i : below(20) ? below(cells) : -1;
    if (has_rows) a.kv_rows = rows.data();
    std::vector<char> is_used(cells * kv_slices);
    for (size_t i = 0; i < mask.size(); i++) {
        int row = rows[i / a.columns / a.tokens * a.columns + i % a.columns];
        if (mask[i] != HIDDEN && row >= 0) is_used[row] = true;
    }
    Cache k(a.k_type, a.k_size, a.kv_heads, cells, kv_slices, is_used);
    Cache v(a.v_type, a.v_size, a.kv_heads, cells, kv_slices, is_used);
    a.k = k.view, a.v = v.view;

    std::vector<float> q(size_t(a.slices) * a.tokens * a.heads * a.k_size), sinks(a.heads);
    for (float &each : q) each = uniform();
    for (float &each : sinks) each = 8 * uniform();
    size_t q_row = a.k_size * sizeof(float);
    a.q = {(char *)q.data(), q_row * a.heads, q_row, q_row * a.heads * a.tokens};
    if (!below(3)) a.sinks = sinks.data();

    const int threads = pick({2, 3, 4, 7, 17});
    const std::vector<float> out = compute(a, 1), again = compute(a, threads);
    const bool is_same = !memcmp(out.data(), again.data(), out.size() * sizeof(float));
    const bool is_invariant = a.tokens >= 64 || is_same_alone(a, below(a.slices), below(a.tokens), out);
    double worst = 0;
    std::vector<double> scores(a.columns), sums(a.v_size);
    for (size_t row = 0; row < out.size() / a.v_size; row++) {
        const int head = row % a.heads, token = row / a.heads, kv_head = head / (a.heads / a.kv_heads);
        const int32_t *cell_of = &rows[token / a.tokens * a.columns];
        const double slope = slope_of(a, head);
        double most = a.sinks ? sinks[head] : -INFINITY;
        for (int column = 0; column < a.columns; column++) {
            uint16_t bias = mask[size_t(token) * a.columns + column];
            scores[column] = -INFINITY;
            if (bias == HIDDEN || cell_of[column] < 0) continue;
            const double *key = &k.values[(size_t(cell_of[column]) * a.kv_heads + kv_head) * a.k_size];
            double score = 0;
            for (int d = 0; d < a.k_size; d++) score += q[row * a.k_size + d] * key[d];
            score = a.softcap ? a.softcap * std::tanh(score * a.scale / a.softcap) : score * a.scale;
            most = std::max(most, scores[column] = score + slope * value_of(bias));
        }
        double total = a.sinks ? std::exp(sinks[head] - most) : 0;
        std::fill(sums.begin(), sums.end(), 0);
        for (int column = 0; column < a.columns; column++) {
            if (scores[column] == -INFINITY) continue;
            const double *value = &v.values[(size_t(cell_of[column]) * a.kv_heads + kv_head) * a.v_size];
            double weight = std::exp(scores[column] - most);
            total += weight;
            for (int d = 0; d < a.v_size; d++) sums[d] += weight * value[d];
        }
        // A float's rounding error grows with the score.
        const double allowed = TOLERANCE * std::max(1.0, a.scale * std::sqrt(a.k_size) / 16);
        for (int d = 0; d < a.v_size; d++) {
            double error = std::abs(out[row * a.v_size + d] - (total ? sums[d] / total : 0)) / allowed;
            worst = std::max(worst, std::isnan(error) ? INFINITY : error);
        }
    }
    if (!is_invariant) printf("seed %d: a token differs when it is computed alone\n", seed);
    if (worst > 1 || !is_same) {
        printf(
            "seed %d: %g of the tolerance, %s with %d threads; mask %d, %d slices, %d tokens, %d/%d heads, "
            "%d columns, sizes %d and %d\n",
            seed, worst, is_same ? "the same" : "different", threads, kind, a.slices, a.tokens, a.heads,
            a.kv_heads, a.columns, a.k_size, a.v_size);
    }
    return is_same && is_invariant ? worst : INFINITY;
}

int main(int, char **arguments) {
    const int first = atoi(arguments[1]), count = atoi(arguments[2]);
    double worst = 0;
    for (int seed = first; seed < first + count; seed++) worst = std::max(worst, try_case(seed));
    printf("%d cases, at worst %.2f of the tolerance\n", count, worst);
    return worst > 1;
}
