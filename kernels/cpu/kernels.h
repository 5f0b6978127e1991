/* The CPU back end: products with matrices that stay as the checkpoint stores them. Python calls it through ctypes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum Kind { SYMMETRIC, AFFINE, FLOAT };
enum Dtype { F32, F16, BF16 };

/* The fields after `cols` are those of `Encoding` in checkpoint/encodings.py. `cols` is a multiple of 8. */
typedef struct {
    const uint8_t *weights;
    const void *scales;
    const void *biases;
    int32_t rows, cols, kind, bits, group, dtype, is_signed;
} Matrix;

/* Whether this processor can run the functions below. */
int mlxglm_supported(void);

/* With w as `heads` blocks of rows: y[h] = x[h] @ w[h].T, for x [heads, tokens, cols].
 * A token's result does not depend on the other tokens. Returns 0, or -1 when out of memory. */
int mlxglm_multiply_transposed(const Matrix *w, const float *x, float *y, int heads, int tokens);

/* Likewise y[h] = x[h] @ w[h], for x [heads, tokens, rows / heads]. */
int mlxglm_multiply(const Matrix *w, const float *x, float *y, int heads, int tokens);

/* Rows first .. first + count of w, as floats. */
void mlxglm_dequantize(const Matrix *w, int first, int count, float *out);

/* Inside the library. */

void dequantize_row(const Matrix *w, size_t row, float *out);

/* Calls work(context, i) for each i below count, on all cores unless `operations` is too few to repay waking them. */
void parallel_for(int count, size_t operations, void (*work)(void *, int), void *context);
