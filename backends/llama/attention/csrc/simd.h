// Vectors of floats, in the vector extensions of GCC and Clang. Only this file knows the instruction set.
// Like the kernel's other headers it has internal linkage, so that the linker cannot mix two sets.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>

#if defined(__aarch64__)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace {

// A test may ask for 16 lanes without AVX-512. Each operation then takes two halves.
#if defined(__AVX512F__) || defined(SIXTEEN_LANES)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 8, REGISTERS = 16;
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float vec4 __attribute__((vector_size(16)));
typedef uint16_t half;

constexpr half HALF_MINUS_INFINITY = 0xfc00;

template <class T> INLINE T load_as(const void *from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE vec load(const float *from) { return load_as<vec>(from); }
template <class T> INLINE void store(float *to, T value) { memcpy(to, &value, sizeof value); }
INLINE vec splat(float value) { return value - vec{}; }
template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }
constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

#if defined(__aarch64__)

INLINE vec load_f16(const void *from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
INLINE vec splat_f16(const void *from) { return splat(load_as<__fp16>(from)); }
INLINE vec load_i8(const void *from) {
    int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(load_as<uint32_t>(from)));
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
INLINE vec max(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE bool any_greater(vec a, vec b) { return vmaxvq_u32(vcgtq_f32(a, b)); }

// A bit for each of 32 values that equals `value`.
INLINE uint32_t equal_bits(const half *from, half value) {
    const uint16x8_t weights = {1, 2, 4, 8, 16, 32, 64, 128};
    uint32_t bits = 0;
    UNROLL for (int i = 0; i < 32; i += 8) {
        uint16x8_t equal = vceqq_u16(vld1q_u16(from + i), vdupq_n_u16(value));
        bits |= uint32_t(vaddvq_u16(vandq_u16(equal, weights))) << i;
    }
    return bits;
}

#else

#if defined(__AVX512F__)
INLINE vec load_f16(const void *from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }
INLINE vec splat_f16(const void *from) { return _mm512_cvtph_ps(_mm256_set1_epi16(load_as<short>(from))); }
INLINE vec load_i8(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_as<__m128i>(from)));
}
INLINE vec max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE bool any_greater(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
#else
template <class Make> INLINE vec by_eights(Make make) {
    __m256 parts[LANES / 8];
    UNROLL for (int i = 0; i < LANES / 8; i++)
        parts[i] = make(8 * i);
    return load_as<vec>(parts);
}
INLINE __m256 eight(const vec &all, int first) { return load_as<__m256>((const float *)&all + first); }

INLINE vec load_f16(const void *from) {
    return by_eights([=](int i) { return _mm256_cvtph_ps(load_as<__m128i>((const half *)from + i)); });
}
INLINE vec splat_f16(const void *from) {
    return by_eights([=](int) { return _mm256_cvtph_ps(_mm_set1_epi16(load_as<short>(from))); });
}
INLINE vec load_i8(const void *from) {
    return by_eights([=](int i) {
        return _mm256_cvtepi32_ps(
            _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)((const char *)from + i))));
    });
}
INLINE vec max(vec a, vec b) {
    return by_eights([&](int i) { return _mm256_max_ps(eight(a, i), eight(b, i)); });
}
INLINE bool any_greater(vec a, vec b) {
    int bits = 0;
    UNROLL for (int i = 0; i < LANES; i += 8) {
        bits |= _mm256_movemask_ps(_mm256_cmp_ps(eight(a, i), eight(b, i), _CMP_GT_OQ));
    }
    return bits;
}
#endif

// A bit for each of 32 values that equals `value`.
INLINE uint32_t equal_bits(const half *from, half value) {
    __m256i wanted = _mm256_set1_epi16(short(value));
    __m256i low = _mm256_cmpeq_epi16(load_as<__m256i>(from), wanted);
    __m256i high = _mm256_cmpeq_epi16(load_as<__m256i>(from + 16), wanted);
    return uint32_t(_mm256_movemask_epi8(_mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0xd8)));
}

#endif

// Picks four values within each group of four lanes: 0 to 3 from a, and 4 to 7 from b.
template <int A, int B, int C, int D, int... LANE>
INLINE vec shuffle(vec a, vec b, std::integer_sequence<int, LANE...>) {
    constexpr int picks[] = {A, B, C, D};
#define SOURCE_LANES (LANE / 4 * 4 + picks[LANE % 4] % 4 + picks[LANE % 4] / 4 * LANES)...
#if defined(__clang__)
    return __builtin_shufflevector(a, b, SOURCE_LANES);
#else
    return __builtin_shuffle(a, b, ivec{SOURCE_LANES});
#endif
#undef SOURCE_LANES
}

template <int A, int B, int C, int D> INLINE vec shuffle(vec a, vec b) {
    return shuffle<A, B, C, D>(a, b, std::make_integer_sequence<int, LANES>());
}

INLINE vec4 four(const vec &all, int first) { return load_as<vec4>((const float *)&all + first); }

// Transposes the 4 × 4 values in each group of four lanes.
INLINE void transpose(vec (&v)[4]) {
    vec a = shuffle<0, 4, 1, 5>(v[0], v[1]), b = shuffle<2, 6, 3, 7>(v[0], v[1]);
    vec c = shuffle<0, 4, 1, 5>(v[2], v[3]), d = shuffle<2, 6, 3, 7>(v[2], v[3]);
    v[0] = shuffle<0, 1, 4, 5>(a, c), v[1] = shuffle<2, 3, 6, 7>(a, c);
    v[2] = shuffle<0, 1, 4, 5>(b, d), v[3] = shuffle<2, 3, 6, 7>(b, d);
}

// The sum of the lanes of each of four vectors.
INLINE vec4 sum_each(const vec *v) {
    vec a = shuffle<0, 4, 1, 5>(v[0], v[1]) + shuffle<2, 6, 3, 7>(v[0], v[1]);
    vec b = shuffle<0, 4, 1, 5>(v[2], v[3]) + shuffle<2, 6, 3, 7>(v[2], v[3]);
    vec groups = shuffle<0, 1, 4, 5>(a, b) + shuffle<2, 3, 6, 7>(a, b);
    vec4 sums = four(groups, 0);
    UNROLL for (int i = 4; i < LANES; i += 4)
        sums += four(groups, i);
    return sums;
}

// A sum of floats in double precision. Rounded to a float, it does not depend on the order of the terms.
struct Sum {
    typedef float Floats __attribute__((vector_size(2 * LANES)));
    typedef double Doubles __attribute__((vector_size(4 * LANES)));
    Doubles lanes;

    INLINE void add(const vec &terms) { lanes += widen(&terms, 0) + widen(&terms, LANES / 2); }
    INLINE float total() const {
        double sum = 0;
        for (int i = 0; i < LANES / 2; i++) sum += lanes[i];
        return sum;
    }

  private:
    static INLINE Doubles widen(const vec *terms, int first) {
        const Floats part = load_as<Floats>((const float *)terms + first);
#if defined(__AVX512F__)
        return _mm512_cvtps_pd(part);
#elif defined(__AVX2__) && !defined(SIXTEEN_LANES)
        // GCC would convert two at a time.
        return _mm256_cvtps_pd(part);
#else
        return __builtin_convertvector(part, Doubles);
#endif
    }
};

INLINE float max_lane(vec v) {
    v = max(v, shuffle<2, 3, 0, 1>(v, v));
    v = max(v, shuffle<1, 0, 3, 2>(v, v));
    float most = v[0];
    UNROLL for (int i = 4; i < LANES; i += 4)
        most = max<float>(most, v[i]);
    return most;
}

// 2^(x - shift), to within 3e-7 of itself, for x - shift up to 127. Below -64 it gives zero, which keeps
// denormals out of the sums. The shift is an even integer, so that it changes nothing but the exponent.
INLINE vec exp2(vec x, float shift = 0) {
    // Adding this leaves the nearest integer, with the exponent's bias, in the low bits.
    const float rounder = (0x1.8p23f + 127) - shift;
    vec rounded = x + rounder;
    vec f = x - (rounded - rounder);
    vec power = 0.0555073375f + f * (0.00967151286f + f * 0.00132647271f);
    power = 1 + f * (0.693146978f + f * (0.240222421f + f * power));
    return (vec)((ivec)(power * (vec)((uvec)rounded << 23)) & ~(x < shift - 64));
}

INLINE float exp2(float x, float shift = 0) { return exp2(splat(x), shift)[0]; }
INLINE float next_even(float x) { return 2 * __builtin_ceilf(x / 2); }

}  // namespace
