/* Each kind's loops over a row, built around its decoder. The install writes decoders.h from mlxglm/encodings. */
#include "pieces.h"

enum { PREFETCH_BYTES = 1024 };

BEGIN_SIMD

#include "decoders.h"

typedef Piece Decoder(Bytes block, uint piece, Codebook book, float group_scale, float group_bias);

INLINE float group_value(const void *values, int dtype, size_t i) {
    if (dtype == F32) return ((const float *)values)[i];
    Bytes at = (Bytes)values + 2 * i;
    return dtype == F16 ? half_at(at) : ((Eight)((Words){short_at(at) << 16}))[0];
}

INLINE void prefetch_after(Bytes block, const int nbytes) {
    for (int line = 0; line < nbytes; line += 64) __builtin_prefetch(block + PREFETCH_BYTES + line);
}

INLINE void decode_columns(const Matrix *w, size_t row, int first, int count, float *out, Decoder decode,
                           const int columns, const int nbytes, const int group_tensors) {
    const int runs = MIN(columns, 32) / LANES, group = group_tensors ? w->group : w->cols, end = first + count;
    const Codebook book = w->codebook;
    Bytes block = w->weights + (row * w->cols + first) / columns * nbytes;
    Floats *next = (Floats *)out;
    size_t place = row * ((w->cols + group - 1) / group) + first / group;
    for (int col = first, stop = first / group * group + group; col < end; place++, stop += group) {
        const float scale = group_tensors > 0 ? group_value(w->scales, w->dtype, place) : 0;
        const float bias = group_tensors > 1 ? group_value(w->biases, w->dtype, place) : 0;
        for (; col < MIN(stop, end); col += columns, block += nbytes) {
            if (!group_tensors) prefetch_after(block, nbytes);
#pragma GCC unroll 8
            for (int piece = 0; piece < columns / (runs * LANES); piece++) {
                const Piece p = decode(block, piece, book, scale, bias);
#pragma GCC unroll 4
                for (int r = 0; r < runs; r++) *next++ = p.values[r] * p.scales[r] + p.biases[r];
            }
        }
    }
}

INLINE float dot_row(const Matrix *w, size_t row, const float *x, Decoder decode, const int columns, const int nbytes) {
    const int blocks = w->cols / columns;
    const Floats *next = (const Floats *)x;
    Floats sums[CHAINS] = {0};
    for (Bytes block = w->weights + row * blocks * nbytes, end = block + blocks * nbytes; block < end; block += nbytes) {
        prefetch_after(block, nbytes);
#pragma GCC unroll 8
        for (int piece = 0; piece < columns / 32; piece++) {
            const Piece p = decode(block, piece, w->codebook, 0, 0);
#pragma GCC unroll 4
            for (int r = 0; r < CHAINS; r++) sums[r] += (p.values[r] * p.scales[r] + p.biases[r]) * *next++;
        }
    }
    return SUM_CHAINS(sums);
}

#define LOOPS(name, columns, nbytes, group_tensors, is_block_quantized)                                \
    static void decode_columns_##name(const Matrix *w, size_t row, int first, int count, float *out) { \
        decode_columns(w, row, first, count, out, decode_##name, columns, nbytes, group_tensors);      \
    }                                                                                                  \
    static float dot_row_##name(const Matrix *w, size_t row, const float *x) {                         \
        return dot_row(w, row, x, decode_##name, columns, nbytes);                                     \
    }
FOR_EACH_KIND(LOOPS)

#define ENTRY(name, columns, nbytes, group_tensors, is_block_quantized) \
    {#name, decode_columns_##name, is_block_quantized ? dot_row_##name : NULL},
const Kind KINDS[] = {FOR_EACH_KIND(ENTRY)};

int mlxglm_kind(const char *name) {
    for (size_t i = 0; i < sizeof KINDS / sizeof *KINDS; i++)
        if (!strcmp(KINDS[i].name, name)) return i;
    return -1;
}

/* On the calling thread alone: BLAS runs next, and its threads spin on the other cores between calls. */
void mlxglm_dequantize(const Matrix *w, int first, int count, float *out) {
    for (int i = 0; i < count; i++) KINDS[w->kind].decode(w, first + i, 0, w->cols, out + (size_t)i * w->cols);
}

END_SIMD
