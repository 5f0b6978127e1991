/* The C kernels against plain loops, as a program, for targets that Python does not run on here.
 * It reads matrices: a kind's name, rows, cols, group and dtype, then the four parts and the values as doubles. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

enum { HEADS = 2 };

static float *random_floats(int count) {
    float *values = malloc(count * sizeof(float));
    for (int i = 0; i < count; i++) values[i] = rand() / (float)RAND_MAX - 0.5f;
    return values;
}

static void *read_part(void) {
    size_t nbytes;
    if (scanf("%zu:", &nbytes) != 1) exit(1);
    void *part = malloc(nbytes);
    if (fread(part, 1, nbytes, stdin) != nbytes) exit(1);
    return part;
}

static int agrees(const Matrix *w, const double *values, int tokens, int transposed) {
    const int rows = w->rows / HEADS, cols = w->cols, in = transposed ? cols : rows, out = transposed ? rows : cols;
    float *x = random_floats(HEADS * tokens * in), *y = random_floats(HEADS * tokens * out);
    (transposed ? mlxglm_multiply_transposed : mlxglm_multiply)(w, x, y, HEADS, tokens);

    double error = 0, size = 0;
    for (int t = 0; t < HEADS * tokens; t++)
        for (int o = 0, first = t / tokens * rows; o < out; o++) {
            double sum = 0;
            for (int i = 0; i < in; i++)
                sum += x[t * in + i] * values[transposed ? (first + o) * cols + i : (first + i) * cols + o];
            error += pow(y[t * out + o] - sum, 2), size += sum * sum;
        }
    free(x), free(y);
    return sqrt(error / size) < 5e-6;
}

int main(void) {
    char name[16];
    int count = 0;
    if (!mlxglm_supported()) return 1;
    for (Matrix w; scanf("%15s %d %d %d %d", name, &w.rows, &w.cols, &w.group, &w.dtype) == 5;) {
        void *parts[5];
        for (int i = 0; i < 5; i++) parts[i] = read_part();
        w.weights = parts[0], w.scales = parts[1], w.biases = parts[2], w.codebook = parts[3];
        w.kind = mlxglm_kind(name);
        for (int variant = 0; variant < 4; variant++) count += agrees(&w, parts[4], variant & 1 ? 11 : 1, variant & 2);
        for (int i = 0; i < 5; i++) free(parts[i]);
    }
    printf("%d products agree\n", count);
}
