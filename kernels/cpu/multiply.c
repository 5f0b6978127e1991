/* Products for few tokens, in any encoding. The activations are never rounded.
 *
 * One token is multiplied as the weights are decoded. For more, a tile of weights is decoded into the first-level
 * cache. Both add their terms in the same order, so a token's result has the same bits in any company.
 */
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

BEGIN_SIMD

enum {
    TILE_ROWS = 4,
    TILE_COLS = 512, /* whole blocks of every kind */
    MAX_TOKENS = 96, /* that share one decoding */
};

typedef struct {
    const Matrix *w;
    const float *x;
    float *y;
    int tokens, rows, panels, groups; /* each for one head */
} Product;

typedef float Tile[TILE_ROWS][TILE_COLS];
typedef Floats Sums[TILE_ROWS][CHAINS];
typedef void AddTile(Tile tile, int cols, const float *x, int stride, int tokens, Sums *sums);

/* Adds a tile's products with each token to its sums, for `group` tokens at a time, whose sums fill the registers.
 * A wider vector is several neighbouring chains, so it changes no bit. */
#define ADD_TILE(name, Vector, group)                                                                             \
    INLINE void name##_group(Tile tile, int cols, const float *x, int stride, const int tokens, Sums *sums) {     \
        const int lanes = sizeof(Vector) / sizeof(float), chains = CHAINS * LANES / lanes;                        \
        for (int chain = 0; chain < chains; chain++) {                                                            \
            Vector own[group * TILE_ROWS];                                                                        \
            UNROLL for (int i = 0; i < tokens * TILE_ROWS; i++) own[i] = ((Vector *)sums)[i * chains + chain];    \
            for (int col = chain * lanes; col < cols; col += chains * lanes)                                      \
                UNROLL for (int i = 0; i < tokens * TILE_ROWS; i++) own[i] +=                                     \
                    *(Vector *)(tile[i % TILE_ROWS] + col) * *(const Vector *)(x + i / TILE_ROWS * stride + col); \
            UNROLL for (int i = 0; i < tokens * TILE_ROWS; i++)((Vector *)sums)[i * chains + chain] = own[i];     \
        }                                                                                                         \
    }                                                                                                             \
    static void name(Tile tile, int cols, const float *x, int stride, int tokens, Sums *sums) {                   \
        for (; tokens > 0; tokens -= group, x += group * stride, sums += group)                                   \
            UNROLL for (int count = 1; count <= group; count++) if (count == MIN(tokens, group))                  \
                name##_group(tile, cols, x, stride, count, sums);                                                 \
    }

ADD_TILE(add_tile, Floats, 3)

END_SIMD

#ifdef __x86_64__
BEGIN_AVX512
typedef float WideFloats __attribute__((vector_size(64), aligned(4), may_alias));
ADD_TILE(add_wide_tile, WideFloats, 6)
END_SIMD
#endif

BEGIN_SIMD

static AddTile *fastest_add_tile(int cols) {
#ifdef __x86_64__
    if (cols % 16 == 0 && __builtin_cpu_supports("avx512f")) return add_wide_tile;
#endif
    return add_tile;
}

/* All the rows go over the same columns before the next, while that part of x is in the second-level cache. */
static void multiply_rows(const Product *p, size_t first_row, int rows, const float *x, int tokens, float *y) {
    const int cols = p->w->cols, tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    AddTile *add = fastest_add_tile(cols);
    _Alignas(64) Tile tile;
    _Alignas(64) Sums sums[tiles * tokens];
    memset(sums, 0, sizeof sums);
    for (int first = 0; first < cols; first += TILE_COLS)
        for (int i = 0, count = MIN(TILE_COLS, cols - first); i < tiles; i++) {
            for (int r = 0; r < TILE_ROWS; r++)
                KINDS[p->w->kind].decode(p->w, first_row + MIN(i * TILE_ROWS + r, rows - 1), first, count, tile[r]);
            add(tile, count, x + first, cols, tokens, sums + i * tokens);
        }
    for (int t = 0; t < tokens; t++)
        for (int r = 0; r < rows; r++)
            y[(size_t)t * p->rows + r] = SUM_CHAINS(sums[r / TILE_ROWS * tokens + t][r % TILE_ROWS]);
}

/* A group of tokens meets every panel before the next group starts, so that it stays in the cache. */
static void panel_work(void *context, int i) {
    const Product *p = context;
    const Kind *kind = KINDS + p->w->kind;
    const size_t group = i / p->panels % p->groups, head = i / p->panels / p->groups;
    const int first = i % p->panels * PANEL, rows = MIN(PANEL, p->rows - first);
    const int token = group * p->tokens / p->groups, tokens = (group + 1) * p->tokens / p->groups - token;
    const float *x = p->x + (head * p->tokens + token) * p->w->cols;
    float *y = p->y + (head * p->tokens + token) * p->rows + first;
    if (tokens == 1 && kind->dot)
        for (int row = 0; row < rows; row++) y[row] = kind->dot(p->w, head * p->rows + first + row, x);
    else
        multiply_rows(p, head * p->rows + first, rows, x, tokens, y);
}

int mlxglm_multiply_transposed(const Matrix *w, const float *x, float *y, int heads, int tokens) {
    const int tuned = multiply_integers(w, x, y, heads, tokens);
    if (tuned <= 0) return tuned;
    const int rows = w->rows / heads, panels = (rows + PANEL - 1) / PANEL;
    const size_t nbytes = (size_t)heads * tokens * w->cols * sizeof(float);
    float *aligned = aligned_alloc(64, (nbytes / 64 + 1) * 64); /* A load that straddles cache lines costs double. */
    if (!aligned) return -1;
    Product p = {w, memcpy(aligned, x, nbytes), y, tokens, rows, panels, (tokens + MAX_TOKENS - 1) / MAX_TOKENS};
    parallel_for(heads * p.groups * panels, (size_t)w->rows * w->cols * tokens, panel_work, &p);
    free(aligned);
    return 0;
}

static void head_work(void *context, int head) {
    const Product *p = context;
    const int vectors = p->w->cols / LANES;
    const float *x = p->x + (size_t)head * p->tokens * p->rows;
    Floats decoded[vectors], *y = (Floats *)p->y + (size_t)head * p->tokens * vectors;
    memset(y, 0, (size_t)p->tokens * vectors * sizeof(Floats));
    for (int row = 0; row < p->rows; row++) {
        mlxglm_dequantize(p->w, head * p->rows + row, 1, (float *)decoded);
        for (int t = 0; t < p->tokens; t++) {
            const float factor = x[t * p->rows + row];
            for (int v = 0; v < vectors; v++) y[t * vectors + v] += decoded[v] * factor;
        }
    }
}

int mlxglm_multiply(const Matrix *w, const float *x, float *y, int heads, int tokens) {
    Product p = {w, x, y, tokens, w->rows / heads, 1, 1};
    parallel_for(heads, (size_t)w->rows * w->cols * tokens, head_work, &p);
    return 0;
}

END_SIMD
