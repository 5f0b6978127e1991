/* Eight-lane vectors: one AVX2 register, or a pair of NEON ones. Code between BEGIN_SIMD and END_SIMD may run only
 * once mlxglm_supported() has agreed. */
#pragma once

#include <stdint.h>

#include "kernels.h"

#if defined(__x86_64__) && defined(__clang__)
#define BEGIN_SIMD _Pragma("clang attribute push(__attribute__((target(\"avx2,fma,f16c\"))), apply_to = function)")
#define END_SIMD _Pragma("clang attribute pop")
#elif defined(__x86_64__)
#define BEGIN_SIMD _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,fma,f16c\")")
#define END_SIMD _Pragma("GCC pop_options")
#else
#define BEGIN_SIMD
#define END_SIMD
#endif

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
