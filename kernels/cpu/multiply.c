/* Products for few tokens, in any encoding. The activations are never rounded.
 *
 * One token is multiplied as the weights are decoded. For more, a tile of weights is decoded into the first-level
 * cache. Both add their terms in the same order, so a token's result has the same bits in any company.
 */
#include <string.h>

#include "vectors.h"

BEGIN_SIMD

enum {
    TILE_ROWS = 4,
    TILE_TOKENS = 3,  /* with the rows, twelve sums in registers */
    TILE_COLS = 1024, /* whole blocks of every kind */
    MAX_TOKENS = 48,  /* that share one decoding */
};

typedef struct {
    const Matrix *w;
    const float *x;
    float *y;
    int tokens, rows, panels; /* the last two for each head */
} Product;

typedef Floats Tile[TILE_ROWS][TILE_COLS / LANES];
typedef Floats Sums[TILE_ROWS][CHAINS];

INLINE void add_tile(Tile tile, int vectors, const Floats *x, int stride, Sums *sums, const int tokens) {
    for (int chain = 0; chain < CHAINS; chain++) {
        Floats own[TILE_TOKENS][TILE_ROWS];
#pragma GCC unroll 12
        for (int i = 0; i < tokens * TILE_ROWS; i++)
            own[i / TILE_ROWS][i % TILE_ROWS] = sums[i / TILE_ROWS][i % TILE_ROWS][chain];
        for (int v = chain; v < vectors; v += CHAINS)
#pragma GCC unroll 12
            for (int i = 0; i < tokens * TILE_ROWS; i++)
                own[i % tokens][i / tokens] += tile[i / tokens][v] * x[i % tokens * stride + v];
#pragma GCC unroll 12
        for (int i = 0; i < tokens * TILE_ROWS; i++)
            sums[i / TILE_ROWS][i % TILE_ROWS][chain] = own[i / TILE_ROWS][i % TILE_ROWS];
    }
}

static void multiply_tile_rows(const Product *p, size_t first_row, int rows, const float *x, int tokens, float *y) {
    const int cols = p->w->cols, stride = cols / LANES;
    _Alignas(64) Tile tile;
    _Alignas(64) Sums sums[MAX_TOKENS];
    memset(sums, 0, tokens * sizeof(Sums));
    for (int first = 0; first < cols; first += TILE_COLS) {
        const int count = MIN(TILE_COLS, cols - first);
        for (int r = 0; r < TILE_ROWS; r++)
            KINDS[p->w->kind].decode(p->w, first_row + MIN(r, rows - 1), first, count, (float *)tile[r]);
        for (int t = 0; t < tokens; t += TILE_TOKENS) {
            const Floats *own = (const Floats *)(x + (size_t)t * cols + first);
            switch (tokens - t) {
                case 1: add_tile(tile, count / LANES, own, stride, sums + t, 1); break;
                case 2: add_tile(tile, count / LANES, own, stride, sums + t, 2); break;
                default: add_tile(tile, count / LANES, own, stride, sums + t, TILE_TOKENS);
            }
        }
    }
    for (int t = 0; t < tokens; t++)
        for (int r = 0; r < rows; r++) y[(size_t)t * p->rows + r] = SUM_CHAINS(sums[t][r]);
}

static void panel_work(void *context, int i) {
    const Product *p = context;
    const Kind *kind = KINDS + p->w->kind;
    const size_t head = i / p->panels, first_row = head * p->rows;
    const int first = i % p->panels * PANEL, last = MIN(first + PANEL, p->rows);
    for (int t = 0; t < p->tokens; t += MAX_TOKENS) {
        const int tokens = MIN(MAX_TOKENS, p->tokens - t);
        const float *x = p->x + (head * p->tokens + t) * p->w->cols;
        float *y = p->y + (head * p->tokens + t) * p->rows;
        if (tokens == 1 && kind->dot)
            for (int row = first; row < last; row++) y[row] = kind->dot(p->w, first_row + row, x);
        else
            for (int row = first; row < last; row += TILE_ROWS)
                multiply_tile_rows(p, first_row + row, MIN(TILE_ROWS, last - row), x, tokens, y + row);
    }
}

int mlxglm_multiply_transposed(const Matrix *w, const float *x, float *y, int heads, int tokens) {
    const int tuned = multiply_integers(w, x, y, heads, tokens);
    if (tuned <= 0) return tuned;
    const int rows = w->rows / heads, panels = (rows + PANEL - 1) / PANEL;
    Product p = {w, x, y, tokens, rows, panels};
    parallel_for(heads * panels, (size_t)w->rows * w->cols * tokens, panel_work, &p);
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
    Product p = {w, x, y, tokens, w->rows / heads, 1};
    parallel_for(heads, (size_t)w->rows * w->cols * tokens, head_work, &p);
    return 0;
}

END_SIMD
