/* The product that is tuned for int4 and int8, straight from the packed bytes.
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
    MAX_TOKENS = 8,   /* as many sums as the registers hold */
    L1_VECTORS = 600, /* of x, kept in the first-level cache while a panel passes */
};

typedef struct {
    const Matrix *w;
    const float *x;
    float *y;
    int bits, is_signed;
    int tokens, rows, panels; /* the last two for each head */
    Floats *spread;           /* x as described above: [head][group of tokens][block][token][code + 1] */
} Product;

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
    const uint32_t flip = bits == 8 && p->is_signed ? 0x80808080 : 0;
    const Words *panel = (const Words *)w->weights + first_row * blocks;
    /* One token reads the panel in order, and looks a little ahead. Several jump between rows, and fetch the next. */
    const char *ahead = tokens == 1 ? (const char *)panel + 2048 : (const char *)(panel + rows * blocks);
    Floats sums[PANEL][MAX_TOKENS];
    for (int row = 0; row < rows; row++)
        for (int t = 0; t < tokens; t++) sums[row][t] = (Floats){0};

    for (int first = 0; first < blocks; first += stretch) {
        const int last = MIN(first + stretch, blocks), group = first / blocks_a_scale, done = first % blocks_a_scale;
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

INLINE size_t token_vectors(const Product *p) { return p->bits == 4 ? p->w->cols / 64 * 9 : p->w->cols / 32 * 5; }

static void spread_work(void *context, int i) {
    const Product *p = context;
    const int size = group_size(p->tokens), within = i % p->tokens % size;
    const int stride = MIN(size, p->tokens - (i % p->tokens - within));
    const float *x = p->x + (size_t)i * p->w->cols;
    Floats *group = p->spread + (i - within) * token_vectors(p);
    if (p->bits == 4) spread_token(x, p->w->cols, group + within * 9, stride, 4);
    else spread_token(x, p->w->cols, group + within * 5, stride, 8);
}

static void block_work(void *context, int i) {
    const Product *p = context;
    const int head = i / p->panels, row = i % p->panels * PANEL, rows = MIN(PANEL, p->rows - row);
    const size_t first_row = (size_t)head * p->rows + row;
    for (int t = 0, size = group_size(p->tokens); t < p->tokens; t += size) {
        const size_t token = (size_t)head * p->tokens + t;
        const Floats *x = p->spread + token * token_vectors(p);
        float *y = p->y + token * p->rows + row;
#define CASE(n)                                                             \
    case n:                                                                 \
        if (p->bits == 4) panel_by_blocks(p, first_row, rows, x, y, 4, n);  \
        else panel_by_blocks(p, first_row, rows, x, y, 8, n);               \
        break;
        switch (MIN(size, p->tokens - t)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) }
    }
}

int multiply_integers(const Matrix *w, const float *x, float *y, int heads, int tokens) {
    const char *name = KINDS[w->kind].name;
    const int is_signed = !strcmp(name, "int8");
    const int bits = !strcmp(name, "int4") ? 4 : is_signed || !strcmp(name, "uint8") ? 8 : 0;
    if (!bits || w->dtype != F32 || w->cols % 64 || w->group % 64) return 1;

    const int rows = w->rows / heads, panels = (rows + PANEL - 1) / PANEL;
    Product p = {w, x, y, bits, is_signed, tokens, rows, panels, NULL};
    p.spread = aligned_alloc(sizeof(Floats), (size_t)heads * tokens * token_vectors(&p) * sizeof(Floats));
    if (!p.spread) return -1;
    parallel_for(heads * tokens, (size_t)heads * tokens * w->cols, spread_work, &p);
    parallel_for(heads * panels, (size_t)w->rows * w->cols * tokens, block_work, &p);
    free(p.spread);
    return 0;
}

END_SIMD
