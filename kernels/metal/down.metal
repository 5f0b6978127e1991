// y = x @ w.T for each task: x [tasks * TOKENS, COLS] -> y [tasks * TOKENS, ROWS].
// table, for each task: the offsets of its codes and scales.
// LANES lanes share a tile of TILE rows, which divides ROWS.

const uint task = threadgroup_position_in_grid.y;
const int lane = int(thread_position_in_grid.x % LANES);
const int row = int(thread_position_in_grid.x / LANES) * TILE;

size_t starts[TOKENS];
UNROLL
for (int t = 0; t < TOKENS; t++) {
  starts[t] = size_t(task * TOKENS) * COLS + t * COLS;
}

// Lanes past the last row repeat it, since all must take part in the sums.
float sums[TILE * TOKENS];
multiply_rows<BITS, GROUP, SIGNED, COLS, TOKENS, TILE, LANES, DEPTH>(
    WORDS_OF(task), table + 2 * task, min(row, ROWS - TILE), lane, x, starts, sums);

if (lane == 0 && row < ROWS) {
  UNROLL
  for (int i = 0; i < TILE * TOKENS; i++) {
    y[(task * TOKENS + i % TOKENS) * ROWS + row + i / TOKENS] = sums[i];
  }
}
