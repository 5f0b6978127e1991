/* Eight-lane vectors: one AVX2 register, or a pair of NEON ones. Code between BEGIN_SIMD and END_SIMD may run only
 * once mlxglm_supported() has agreed. */
#pragma once

#include <stdint.h>

#include "kernels.h"

#define PRAGMA(text) _Pragma(#text)
#ifndef __x86_64__
#define BEGIN_TARGET(features)
#define END_SIMD
#elif defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_SIMD PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_SIMD PRAGMA(GCC pop_options)
#endif
#define BEGIN_SIMD BEGIN_TARGET("avx2,fma,f16c")
#define BEGIN_AVX512 BEGIN_TARGET("avx512f")

#define UNROLL PRAGMA(GCC unroll 24)
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 8 };

/* Aligned like their elements, so that any address may be loaded from. */
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define TO_FLOATS(words) __builtin_convertvector((Ints)(words), Floats)
#define SUM_LANES(v) ((((v)[0] + (v)[4]) + ((v)[2] + (v)[6])) + (((v)[1] + (v)[5]) + ((v)[3] + (v)[7])))
#define SUM_CHAINS(sums) SUM_LANES(((sums)[0] + (sums)[1]) + ((sums)[2] + (sums)[3]))

#define MIN(a, b) ((a) < (b) ? (a) : (b))
