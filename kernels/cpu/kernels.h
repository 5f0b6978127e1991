/* The CPU back end: products with matrices that stay as the checkpoint stores them. Python calls it through ctypes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum Dtype { F32, F16, BF16 };

/* `group` and `dtype` are those of `Encoding` in mlxglm/encodings. `cols` is whole blocks. */
typedef struct {
    const uint8_t *weights;
    const void *scales;
    const void *biases;
    const void *codebook; /* floats for a grid, and 16 signed bytes for a look-up */
    int32_t rows, cols, kind, group, dtype;
} Matrix;

/* Whether this processor can run the functions below. */
int mlxglm_supported(void);

/* The number of the kind that has this name, or -1 if the library was built without it. */
int mlxglm_kind(const char *name);

/* With w as `heads` blocks of rows: y[h] = x[h] @ w[h].T, for x [heads, tokens, cols].
 * A token's result does not depend on the other tokens. Returns 0, or -1 when out of memory. */
int mlxglm_multiply_transposed(const Matrix *w, const float *x, float *y, int heads, int tokens);

/* Likewise y[h] = x[h] @ w[h], for x [heads, tokens, rows / heads]. */
int mlxglm_multiply(const Matrix *w, const float *x, float *y, int heads, int tokens);

/* Rows first .. first + count of w, as floats. */
void mlxglm_dequantize(const Matrix *w, int first, int count, float *out);

/* Inside the library. */

enum {
    PANEL = 32, /* rows of w in one piece of work */
    CHAINS = 4, /* a dot product keeps this many vectors of sums, and adds its vectors of terms to them in turn */
};

typedef struct {
    const char *name;
    /* `count` columns of a row from `first` on. Both are whole blocks. */
    void (*decode)(const Matrix *w, size_t row, int first, int count, float *out);
    /* A row times one token, with no floats in memory between. Null unless the kind is block-quantized. */
    float (*dot)(const Matrix *w, size_t row, const float *x);
} Kind;

extern const Kind KINDS[];

/* The product that is tuned for int4 and int8. Returns 1, having done nothing, for a matrix that it cannot take. */
int multiply_integers(const Matrix *w, const float *x, float *y, int heads, int tokens);

/* Calls work(context, i) for each i below count, on all cores unless `operations` is too few to repay waking them. */
void parallel_for(int count, size_t operations, void (*work)(void *, int), void *context);
