// y = silu(gate x) * up x for each task's rows of x [any, COLS] -> y [tasks * TOKENS, ROWS].
// table, for each task: the offsets of gate's codes and scales, those of up's, then TOKENS rows of x.
// The first half of a threadgroup multiplies by gate and the second by up, so their encodings are free to differ.

constexpr int SIDE = THREADS / 2;  // whole SIMD groups
constexpr int TILES = SIDE / LANES;
threadgroup float ups[TILES * TILE * TOKENS];

const uint task = threadgroup_position_in_grid.y;
const bool is_up = thread_index_in_threadgroup >= SIDE;
const int lane = int(thread_index_in_threadgroup % LANES);
const int tile = int(thread_index_in_threadgroup % SIDE / LANES);
const int row = (int(threadgroup_position_in_grid.x) * TILES + tile) * TILE;
const device uint* entry = table + (4 + TOKENS) * task;

size_t starts[TOKENS];
UNROLL
for (int t = 0; t < TOKENS; t++) {
  starts[t] = size_t(entry[4 + t]) * COLS;
}

// Lanes past the last row repeat it, since all must take part in the sums.
float sums[TILE * TOKENS];
if (is_up) {
  multiply_rows<UP_BITS, UP_GROUP, UP_SIGNED, COLS, TOKENS, TILE, LANES, DEPTH>(
      WORDS_OF(task), entry + 2, min(row, ROWS - TILE), lane, x, starts, sums);
  if (lane == 0) {
    UNROLL
    for (int i = 0; i < TILE * TOKENS; i++) {
      ups[tile * TILE * TOKENS + i] = sums[i];
    }
  }
} else {
  multiply_rows<BITS, GROUP, SIGNED, COLS, TOKENS, TILE, LANES, DEPTH>(
      WORDS_OF(task), entry, min(row, ROWS - TILE), lane, x, starts, sums);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

if (!is_up && lane == 0 && row < ROWS) {
  UNROLL
  for (int i = 0; i < TILE * TOKENS; i++) {
    const float decay = exp(-fabs(sums[i]));  // never overflows
    const float sigmoid = (sums[i] < 0.0f ? decay : 1.0f) / (1.0f + decay);
    y[(task * TOKENS + i % TOKENS) * ROWS + row + i / TOKENS] = sums[i] * sigmoid * ups[tile * TILE * TOKENS + i];
  }
}
