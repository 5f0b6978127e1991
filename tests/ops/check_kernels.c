/* The C kernels against plain loops, as a program, for targets that Python does not run on here. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

enum { ROWS = 70, COLS = 1792, HEADS = 2 };

static float *random_floats(int count) {
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = rand() / (float)RAND_MAX - 0.5f;
    return values;
}

static double value(const Matrix *w, int row, int col) {
    int i = row * COLS + col, groups = (COLS + w->group - 1) / w->group;
    int code = w->bits == 8 ? (int8_t)w->weights[i] : (w->weights[i / 2] >> i % 2 * 4 & 15) - 8;
    return code * (double)((const float *)w->scales)[row * groups + col / w->group];
}

static int agrees(int bits, int group, int tokens, int transposed) {
    const int rows = ROWS / HEADS, in = transposed ? COLS : rows, out = transposed ? rows : COLS;
    uint8_t *codes = malloc(ROWS * COLS * bits / 8);
    for (int i = 0; i < ROWS * COLS * bits / 8; i++) codes[i] = rand();
    float *scales = random_floats(ROWS * ((COLS + group - 1) / group));
    float *x = random_floats(HEADS * tokens * in), *y = random_floats(HEADS * tokens * out);
    Matrix w = {codes, scales, NULL, ROWS, COLS, SYMMETRIC, bits, group, F32, bits == 8};
    (transposed ? mlxglm_multiply_transposed : mlxglm_multiply)(&w, x, y, HEADS, tokens);

    double error = 0, size = 0;
    for (int t = 0; t < HEADS * tokens; t++)
        for (int o = 0, first = t / tokens * rows; o < out; o++) {
            double sum = 0;
            for (int i = 0; i < in; i++) sum += x[t * in + i] * (transposed ? value(&w, first + o, i) : value(&w, first + i, o));
            error += pow(y[t * out + o] - sum, 2), size += sum * sum;
        }
    free(codes), free(scales), free(x), free(y);
    return sqrt(error / size) < 5e-6;
}

int main(void) {
    const int formats[][2] = {{4, 64}, {4, 192}, {4, 32}, {4, COLS}, {8, COLS}};
    int count = 0;
    if (!mlxglm_supported()) return 1;
    for (int f = 0; f < 5; f++)
        for (int variant = 0; variant < 4; variant++)
            count += agrees(formats[f][0], formats[f][1], variant & 1 ? 11 : 1, variant & 2);
    printf("%d products agree\n", count);
}
