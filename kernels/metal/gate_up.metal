// y = silu(gate x) * up x for each task's rows of x [any, COLS] -> y [tasks * TOKENS, ROWS]. TILE divides ROWS.
// table: the bits of 2^23, then for each task the offsets of gate's codes and scales, those of up's, and its rows of x.
// Even SIMD groups multiply by gate, and the next one by the same rows of up.

constexpr uint SUMS = TILE * TOKENS;
threadgroup float4 staged[TOKENS * DEPTH * 32 * PIECE_STRIDE];
threadgroup float products[THREADS / 32 * SUMS];

const uint index = thread_index_in_threadgroup;
const uint task = threadgroup_position_in_grid.y;
const uint row = (threadgroup_position_in_grid.x * (THREADS / 64) + index / 64) * TILE;
const device uint* entry = table + 1 + (4 + TOKENS) * task;

size_t starts[TOKENS];
UNROLL
for (int t = 0; t < TOKENS; t++) {
  starts[t] = size_t(entry[4 + t]) * COLS;
}

// SIMD groups past the last row repeat it, since all must reach the barriers.
float sums[SUMS];
multiply_rows<BITS, GROUP, SIGNED, COLS, TOKENS, TILE, DEPTH>(
    WORDS_OF(task), entry + index / 32 % 2 * 2, min(row, uint(ROWS - TILE)), x, starts, staged, index, table[0], sums);

if (index % 32 == 0) {
  UNROLL
  for (uint i = 0; i < SUMS; i++) {
    products[index / 32 * SUMS + i] = sums[i];
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const uint own = index % 64;
if (own < SUMS && row < ROWS) {
  const float gate = products[index / 64 * 2 * SUMS + own];
  const float up = products[(index / 64 * 2 + 1) * SUMS + own];
  y[(task * TOKENS + own % TOKENS) * ROWS + row + own / TOKENS] = swiglu(gate, up);
}
