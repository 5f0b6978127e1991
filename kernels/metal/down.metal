// y = x @ w.T for each task: x [tasks * TOKENS, COLS] -> y [tasks * TOKENS, ROWS]. TILE divides ROWS.
// table: the bits of 2^23, then for each task the offsets of its codes and scales.

threadgroup float4 staged[TOKENS * DEPTH * 32 * PIECE_STRIDE];

const uint index = thread_index_in_threadgroup;
const uint task = threadgroup_position_in_grid.y;
const uint row = (threadgroup_position_in_grid.x * (THREADS / 32) + index / 32) * TILE;

size_t starts[TOKENS];
UNROLL
for (int t = 0; t < TOKENS; t++) {
  starts[t] = size_t(task * TOKENS) * COLS + t * COLS;
}

// SIMD groups past the last row repeat it, since all must reach the barriers.
float sums[TILE * TOKENS];
multiply_rows<BITS, GROUP, SIGNED, COLS, TOKENS, TILE, DEPTH>(
    WORDS_OF(task), table + 1 + 2 * task, min(row, uint(ROWS - TILE)), x, starts, staged, index, table[0], sums);

if (index % 32 == 0 && row < ROWS) {
  UNROLL
  for (uint i = 0; i < TILE * TOKENS; i++) {
    y[(task * TOKENS + i % TOKENS) * ROWS + row + i / TOKENS] = sums[i];
  }
}
