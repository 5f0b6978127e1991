/* The operations that decoders are written in. `Block` in mlxglm/encodings/kind.py says what each one gives. */
#pragma once

#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "vectors.h"

#define DECODER INLINE

#define uint uint64_t /* as wide as an address, so that indexing takes no extra step */
typedef const uint8_t *Bytes;
typedef const void *Codebook;
typedef Words Codes; /* a byte for each column */
typedef Floats Eight;
typedef uint64_t Quarters __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef struct {
    Eight values[4];
    float scales[4], biases[4];
} Piece;

#define TIMES_4(f, n) f(n) f(n + 1) f(n + 2) f(n + 3)
#define TIMES_16(f, n) TIMES_4(f, n) TIMES_4(f, n + 4) TIMES_4(f, n + 8) TIMES_4(f, n + 12)
#define TIMES_64(f, n) TIMES_16(f, n) TIMES_16(f, n + 16) TIMES_16(f, n + 32) TIMES_16(f, n + 48)
#define TIMES_128(f, n) TIMES_64(f, n) TIMES_64(f, n + 64)

/* Loading a float is cheaper than moving an integer to the vector unit and converting it. */
#define NUMBER(n) n,
static const float NUMBERS[] = {TIMES_128(NUMBER, -256) TIMES_128(NUMBER, -128) TIMES_128(NUMBER, 0) TIMES_128(NUMBER, 128)};

/* Floats' sign bits, for each value of eight sign bits and of seven. */
#define SIGN(n, bit) (uint32_t)((n) >> (bit)) << 31
#define SIGNS(n) {SIGN(n, 0), SIGN(n, 1), SIGN(n, 2), SIGN(n, 3), SIGN(n, 4), SIGN(n, 5), SIGN(n, 6), SIGN(n, 7)},
#define EVEN_SIGNS(n) SIGNS((n) | (0x6996 >> (((n) ^ (n) >> 4) & 15) & 1) << 7)
static _Alignas(64) const uint32_t EIGHT_SIGNS[][LANES] = {TIMES_128(SIGNS, 0) TIMES_128(SIGNS, 128)};
static _Alignas(64) const uint32_t SEVEN_SIGNS[][LANES] = {TIMES_128(EVEN_SIGNS, 0)};

BEGIN_SIMD

INLINE uint64_t little_endian(Bytes at, const int count) {
    uint64_t value = 0;
    memcpy(&value, at, count);
    return value;
}

INLINE uint byte_at(Bytes at) { return *at; }
INLINE uint short_at(Bytes at) { return little_endian(at, 2); }
INLINE uint word_at(Bytes at) { return little_endian(at, 4); }
INLINE float number(uint integer, uint zero) { return (NUMBERS + 256 - zero)[integer]; }

INLINE Codes bits_at(Bytes at, unsigned shift, unsigned width) {
    Codes bytes;
    memcpy(&bytes, at, sizeof bytes);
    return bytes >> shift & 0x01010101 * ((1u << width) - 1);
}

INLINE Codes join_codes(Codes low, Codes high, unsigned shift) { return low | high << shift; }

INLINE Eight floats_F32(Bytes at) { return *(const Floats *)at; }

/* Compilers make poor code of these from plain vectors on x86. */
#ifdef __x86_64__

/* Compilers repeat the intrinsic for each piece of a block, and a conversion that they know only once. */
#ifdef __FLT16_MAX__
INLINE float half_at(Bytes at) { return *(const _Float16 *)at; }
#else
INLINE float half_at(Bytes at) { return _cvtsh_ss(short_at(at)); }
#endif
INLINE Eight floats_F16(Bytes at) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)at)); }
INLINE Words eight_shorts(Bytes at) { return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)at)); }
INLINE Codes twice(Bytes at) { return (Codes)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)at)); }

INLINE Eight signed_integers(Codes codes, uint run) {
    const __m128i half = run < 2 ? _mm256_castsi256_si128((__m256i)codes) : _mm256_extracti128_si256((__m256i)codes, 1);
    return TO_FLOATS(_mm256_cvtepi8_epi32(run % 2 ? _mm_unpackhi_epi64(half, half) : half));
}

/* One shuffle across the vector's halves serves all four runs, and those within the halves are cheaper. */
INLINE Eight unsigned_integers(Codes codes, uint run) {
    const __m256i dealt = _mm256_permutevar8x32_epi32((__m256i)codes, (__m256i)(Words){0, 2, 4, 6, 1, 3, 5, 7});
    const Words bytes = (Words){0, 1, 2, 3, 0, 1, 2, 3} + (0x80808000 + 4 * (unsigned)run);
    return TO_FLOATS((Ints)_mm256_shuffle_epi8(dealt, (__m256i)bytes));
}

INLINE Codes entries_of(Codebook book, Codes codes) {
    return (Codes)_mm256_shuffle_epi8((__m256i)twice(book), (__m256i)codes);
}

INLINE Eight two_fours(const float *low, const float *high) {
    return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(low)), _mm_loadu_ps(high), 1);
}

#else

typedef uint16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int8_t SignedBytes __attribute__((vector_size(LANES)));
typedef uint8_t CodeBytes __attribute__((vector_size(4 * LANES)));

INLINE float half_at(Bytes at) { return *(const __fp16 *)at; }
INLINE Words eight_shorts(Bytes at) { return __builtin_convertvector(*(const Shorts *)at, Words); }

INLINE Eight floats_F16(Bytes at) {
    Eight values;
    for (int lane = 0; lane < LANES; lane++) values[lane] = half_at(at + 2 * lane);
    return values;
}

INLINE Codes twice(Bytes at) {
    const uint64_t low = little_endian(at, 8), high = little_endian(at + 8, 8);
    return (Codes)(Quarters){low, high, low, high};
}

INLINE Eight signed_integers(Codes codes, uint run) {
    return TO_FLOATS(__builtin_convertvector((SignedBytes)((Quarters)codes)[run], Ints));
}

INLINE Eight unsigned_integers(Codes codes, uint run) { return signed_integers(codes, run); }

INLINE Codes entries_of(Codebook book, Codes codes) {
    CodeBytes bytes = (CodeBytes)codes;
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = ((Bytes)book)[bytes[i]];
    return (Codes)bytes;
}

INLINE Eight two_fours(const float *low, const float *high) {
    return (Eight){low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
}

#endif

INLINE Eight floats_BF16(Bytes at) { return (Eight)(eight_shorts(at) << 16); }

INLINE Codes nibbles_at(Bytes at) { return twice(at) >> (Words){0, 0, 0, 0, 4, 4, 4, 4} & 0x0F0F0F0F; }

/* Codes are below 128, so the sum stays inside each byte, and flipping its top bit makes it signed. */
INLINE Eight integers(Codes codes, uint run, unsigned zero) {
    if (!zero) return unsigned_integers(codes, run);
    return signed_integers((codes + 0x01010101 * (128 - zero)) ^ 0x80808080, run);
}

INLINE Eight look_up(Codebook book, Codes codes, uint run) { return signed_integers(entries_of(book, codes), run); }

INLINE Eight with_signs(Eight magnitudes, uint signs, uint sign_bits) {
    return (Eight)((Words)magnitudes ^ *(const Words *)(sign_bits == 7 ? SEVEN_SIGNS : EIGHT_SIGNS)[signs]);
}

INLINE Eight grid_of_eight(Codebook book, uint index, uint signs, uint sign_bits) {
    return with_signs(((const Eight *)book)[index], signs, sign_bits);
}

INLINE Eight grid_of_fours(Codebook book, size_t low, size_t high, uint signs, uint sign_bits) {
    return with_signs(two_fours((const float *)book + 4 * low, (const float *)book + 4 * high), signs, sign_bits);
}

INLINE Eight packed_at(Bytes at, const unsigned bits, unsigned zero, uint is_signed) {
    const Words lane = {0, 1, 2, 3, 4, 5, 6, 7};
    const uint64_t packed = little_endian(at, bits);
    if (bits == 8 && is_signed) return signed_integers((Codes)(Quarters){packed}, 0);
    const uint32_t low = packed, high = packed >> 4 * bits;
    Words codes = (Words){low, low, low, low, high, high, high, high} >> (lane & 3) * bits;
    if (bits <= 4) codes = ((Words){0} + low) >> lane * bits;
    return TO_FLOATS((codes & ((1u << bits) - 1)) - zero);
}

END_SIMD
