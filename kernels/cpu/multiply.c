/* Products for few tokens, straight from the packed bytes.
 *
 * A block is one vector of weight words: 64 int4 codes or 32 int8 ones. Masking picks code k of every word without
 * moving it, and x is laid out to match: element k of each word's columns in one vector, divided by the 2^(bits * k)
 * that the masked code carries. A last vector holds -zero * sum(x), which removes the codes' offset.
 * That makes three instructions for eight weights, and x is never rounded.
 */
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "vectors.h"

BEGIN_SIMD

enum {
    PANEL = 32,       /* rows of w in one piece of work */
    MAX_TOKENS = 8,   /* as many sums as the registers hold */
    L1_VECTORS = 600, /* of x, kept in the first-level cache while a panel passes */
};

typedef struct {
    const Matrix *w;
    const float *x;
    float *y;
    int tokens, rows, panels; /* the last two for each head */
    Floats *spread;           /* x as described above: [head][group of tokens][block][token][code + 1] */
} Product;

INLINE int min(int a, int b) { return a < b ? a : b; }

INLINE int has_blocks(const Matrix *w) { return w->kind == SYMMETRIC && w->cols % 64 == 0 && w->group % 64 == 0; }

/* Groups of tokens are equal in size, as far as they can be. */
INLINE int group_size(int tokens) {
    int groups = (tokens + MAX_TOKENS - 1) / MAX_TOKENS;
    return (tokens + groups - 1) / groups;
}

INLINE void spread_token(const float *x, int cols, Floats *out, int stride, const int bits) {
    const int codes = 32 / bits;
    for (; cols; cols -= LANES * codes, x += LANES * codes, out += stride * (codes + 1)) {
        Floats sum = {0};
#pragma GCC unroll 8
        for (int k = 0; k < codes; k++) {
            const float *at = x + k;
            Floats v = {at[0],         at[codes],     at[2 * codes], at[3 * codes],
                        at[4 * codes], at[5 * codes], at[6 * codes], at[7 * codes]};
            sum += v;
            out[k] = v * (k == codes - 1 ? 1.0f : 1.0f / (1 << bits * k));
        }
        out[codes] = sum * (float)-(1 << (bits - 1));
    }
}

INLINE void panel_by_blocks(const Product *p, size_t first_row, int rows, const Floats *x, float *y, const int bits,
                            const int tokens) {
    const Matrix *w = p->w;
    const int codes = 32 / bits, blocks = w->cols / (LANES * codes), blocks_a_scale = w->group / (LANES * codes);
    const int groups = (w->cols + w->group - 1) / w->group;
    const int stretch = tokens == 1 ? blocks : L1_VECTORS / (tokens * (codes + 1));
    const uint32_t flip = bits == 8 && w->is_signed ? 0x80808080 : 0;
    const Words *panel = (const Words *)w->weights + first_row * blocks;
    /* One token reads the panel in order, and looks a little ahead. Several jump between rows, and fetch the next. */
    const char *ahead = tokens == 1 ? (const char *)panel + 2048 : (const char *)(panel + rows * blocks);
    Floats sums[PANEL][MAX_TOKENS];
    for (int row = 0; row < rows; row++)
        for (int t = 0; t < tokens; t++) sums[row][t] = (Floats){0};

    for (int first = 0; first < blocks; first += stretch) {
        const int last = min(first + stretch, blocks), group = first / blocks_a_scale, done = first % blocks_a_scale;
        for (int row = 0; row < rows; row++) {
            const float *scale = (const float *)w->scales + (first_row + row) * groups + group;
            const Floats *v = x + first * tokens * (codes + 1);
            Floats sum[MAX_TOKENS];
#pragma GCC unroll 8
            for (int t = 0; t < tokens; t++) sum[t] = sums[row][t];
            for (int block = first, left = blocks_a_scale - done; block < last; block++, v += tokens * (codes + 1)) {
                __builtin_prefetch(ahead, 0, 2);
                ahead += sizeof(Words);
                const Words words = panel[row * blocks + block] ^ flip;
                Floats dots[MAX_TOKENS];
#pragma GCC unroll 8
                for (int t = 0; t < tokens; t++) dots[t] = v[t * (codes + 1) + codes];
#pragma GCC unroll 8
                for (int k = 0; k < codes; k++) {
                    /* The top code is shifted down instead: masked, it would convert as negative. */
                    Floats code = TO_FLOATS(words & ((1u << bits) - 1) << bits * k);
                    if (k == codes - 1) code = TO_FLOATS(words >> bits * k);
#pragma GCC unroll 8
                    for (int t = 0; t < tokens; t++) dots[t] += code * v[t * (codes + 1) + k];
                }
                const float factor = *scale;
#pragma GCC unroll 8
                for (int t = 0; t < tokens; t++) sum[t] += dots[t] * factor;
                if (--left == 0) left = blocks_a_scale, scale++;
            }
#pragma GCC unroll 8
            for (int t = 0; t < tokens; t++) sums[row][t] = sum[t];
        }
    }
    for (int row = 0; row < rows; row++)
        for (int t = 0; t < tokens; t++) y[(size_t)t * p->rows + row] = SUM_LANES(sums[row][t]);
}

INLINE size_t vectors_a_token(const Matrix *w) { return w->bits == 4 ? w->cols / 64 * 9 : w->cols / 32 * 5; }

static void spread_work(void *context, int i) {
    const Product *p = context;
    const int size = group_size(p->tokens), within = i % p->tokens % size;
    const int stride = min(size, p->tokens - (i % p->tokens - within));
    const float *x = p->x + (size_t)i * p->w->cols;
    Floats *group = p->spread + (i - within) * vectors_a_token(p->w);
    if (p->w->bits == 4) spread_token(x, p->w->cols, group + within * 9, stride, 4);
    else spread_token(x, p->w->cols, group + within * 5, stride, 8);
}

static void block_work(void *context, int i) {
    const Product *p = context;
    const int head = i / p->panels, row = i % p->panels * PANEL, rows = min(PANEL, p->rows - row);
    const size_t first_row = (size_t)head * p->rows + row;
    for (int t = 0, size = group_size(p->tokens); t < p->tokens; t += size) {
        const size_t token = (size_t)head * p->tokens + t;
        const Floats *x = p->spread + token * vectors_a_token(p->w);
        float *y = p->y + token * p->rows + row;
#define CASE(n)                                                             \
    case n:                                                                 \
        if (p->w->bits == 4) panel_by_blocks(p, first_row, rows, x, y, 4, n); \
        else panel_by_blocks(p, first_row, rows, x, y, 8, n);               \
        break;
        switch (min(size, p->tokens - t)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
    }
}

/* Every other encoding: each row becomes floats first. */
static void row_work(void *context, int i) {
    const Product *p = context;
    const int head = i / p->panels, first = i % p->panels * PANEL, vectors = p->w->cols / LANES;
    Floats decoded[vectors];
    for (int row = first; row < min(first + PANEL, p->rows); row++) {
        dequantize_row(p->w, (size_t)head * p->rows + row, (float *)decoded);
        for (size_t token = (size_t)head * p->tokens; token < (size_t)(head + 1) * p->tokens; token++) {
            const Floats *x = (const Floats *)p->x + token * vectors;
            Floats sum = {0};
            for (int v = 0; v < vectors; v++) sum += decoded[v] * x[v];
            p->y[token * p->rows + row] = SUM_LANES(sum);
        }
    }
}

int mlxglm_multiply_transposed(const Matrix *w, const float *x, float *y, int heads, int tokens) {
    const int rows = w->rows / heads, panels = (rows + PANEL - 1) / PANEL;
    const size_t operations = (size_t)w->rows * w->cols * tokens;
    Product p = {w, x, y, tokens, rows, panels, NULL};
    if (!has_blocks(w)) {
        parallel_for(heads * panels, operations, row_work, &p);
        return 0;
    }
    p.spread = aligned_alloc(sizeof(Floats), (size_t)heads * tokens * vectors_a_token(w) * sizeof(Floats));
    if (!p.spread) return -1;
    parallel_for(heads * tokens, (size_t)heads * tokens * w->cols, spread_work, &p);
    parallel_for(heads * panels, operations, block_work, &p);
    free(p.spread);
    return 0;
}

static void head_work(void *context, int head) {
    const Product *p = context;
    const int vectors = p->w->cols / LANES;
    const float *x = p->x + (size_t)head * p->tokens * p->rows;
    Floats decoded[vectors], *y = (Floats *)p->y + (size_t)head * p->tokens * vectors;
    memset(y, 0, (size_t)p->tokens * vectors * sizeof(Floats));
    for (int row = 0; row < p->rows; row++) {
        dequantize_row(p->w, (size_t)head * p->rows + row, (float *)decoded);
        for (int t = 0; t < p->tokens; t++) {
            const float factor = x[t * p->rows + row];
            for (int v = 0; v < vectors; v++) y[t * vectors + v] += decoded[v] * factor;
        }
    }
}

int mlxglm_multiply(const Matrix *w, const float *x, float *y, int heads, int tokens) {
    Product p = {w, x, y, tokens, w->rows / heads, 1, NULL};
    parallel_for(heads, (size_t)w->rows * w->cols * tokens, head_work, &p);
    return 0;
}

END_SIMD
