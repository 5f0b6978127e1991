/* Any encoding to floats, a row at a time. */
#include <string.h>

#include "kernels.h"
#include "vectors.h"

BEGIN_SIMD

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float load_float(const void *values, int dtype, size_t i) {
    if (dtype == F32) return ((const float *)values)[i];
    uint32_t bits = ((const uint16_t *)values)[i];
    if (dtype == BF16) return from_bits(bits << 16);
    /* The factor moves a half's exponent to a float's bias, subnormals included. Weights hold no infinities. */
    return from_bits((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
}

/* Eight codes take `bits` bytes, whatever `bits` is. */
INLINE Words eight_codes(const uint8_t *bytes, const int bits) {
    const Words lane = {0, 1, 2, 3, 4, 5, 6, 7};
    uint64_t packed = 0;
    memcpy(&packed, bytes, bits);
    if (bits <= 4) return (((Words){0} + (uint32_t)packed) >> lane * bits) & ((1u << bits) - 1);
    uint32_t low = packed, high = packed >> 4 * bits;
    return ((Words){low, low, low, low, high, high, high, high} >> (lane & 3) * bits) & ((1u << bits) - 1);
}

INLINE void decode_row(const Matrix *w, size_t row, float *out, const int bits) {
    const int cols = w->cols, group = w->group, groups = (cols + group - 1) / group;
    const uint8_t *bytes = w->weights + row * cols / 8 * bits;
    const uint32_t flip = w->is_signed ? 1u << (bits - 1) : 0, zero = w->kind == SYMMETRIC ? 1u << (bits - 1) : 0;
    for (int g = 0, col = 0; g < groups; g++) {
        float scale = load_float(w->scales, w->dtype, row * groups + g);
        float bias = w->kind == AFFINE ? load_float(w->biases, w->dtype, row * groups + g) : 0;
        for (int end = col + group < cols ? col + group : cols; col < end; col += LANES, bytes += bits)
            *(Floats *)(out + col) = TO_FLOATS((eight_codes(bytes, bits) ^ flip) - zero) * scale + bias;
    }
}

void dequantize_row(const Matrix *w, size_t row, float *out) {
    if (w->kind == FLOAT) {
        for (int col = 0; col < w->cols; col++) out[col] = load_float(w->weights, w->dtype, row * w->cols + col);
        return;
    }
    switch (w->bits) {
        case 2: decode_row(w, row, out, 2); break;
        case 3: decode_row(w, row, out, 3); break;
        case 4: decode_row(w, row, out, 4); break;
        case 5: decode_row(w, row, out, 5); break;
        case 6: decode_row(w, row, out, 6); break;
        default: decode_row(w, row, out, 8);
    }
}

/* On the calling thread alone: BLAS runs next, and its threads spin on the other cores between calls. */
void mlxglm_dequantize(const Matrix *w, int first, int count, float *out) {
    for (int i = 0; i < count; i++) dequantize_row(w, first + i, out + (size_t)i * w->cols);
}

END_SIMD
