// y = x @ w.T for each task's rows of x [any, COLS] -> y [tasks * TOKENS, rows]. With GATED, silu(gate x) * up x.
// table: the number of rows, then for each task the offsets in bytes of w (or gate) and of up, and its rows of x.
//
// LANES threads share TILE rows, and each takes a piece of 32 columns at a time. With GATED those rows alternate
// between gate and up. The threadgroup fetches STAGE pieces of x at once for all. The order of the additions depends
// on LANES alone.

constexpr uint PIECES = COLS / 32;
constexpr uint BLOCK_PIECES = BLOCK_COLUMNS / 32;
constexpr uint ROW_BYTES = COLS / BLOCK_COLUMNS * BLOCK_BYTES;
constexpr uint MATRICES = GATED != 0 ? 2 : 1;
constexpr uint STRIDE = 9;  // a piece of x is eight float4; the gap spreads neighbouring lanes over the memory's banks
threadgroup uint2 entries[CODEBOOK_PAIRS];
threadgroup float4 staged[TOKENS * STAGE * STRIDE];

const uint index = thread_index_in_threadgroup;
const uint lane = index % LANES;
const uint task = threadgroup_position_in_grid.y;
const uint rows = table[0];
const uint first_row = thread_position_in_grid.x / LANES * (TILE / MATRICES);
const device uint* entry = table + 1 + (2 + TOKENS) * task;

// Threads past the last row repeat it, since all must reach the barriers.
Bytes blocks[TILE];
float sums[TILE][TOKENS];
UNROLL
for (uint r = 0; r < TILE; r++) {
  const size_t row = min(first_row + r / MATRICES, rows - 1);
  blocks[r] = (Bytes)WORDS_OF(task) + entry[r % MATRICES] + row * ROW_BYTES + lane / BLOCK_PIECES * BLOCK_BYTES;
  UNROLL
  for (uint t = 0; t < TOKENS; t++) {
    sums[r][t] = 0.0f;
  }
}
const Codebook book = copy_codebook<CODEBOOK_PAIRS, THREADS>(codebook, entries, index);

for (uint first = 0; first < PIECES; first += STAGE) {
  const uint count = PIECES % STAGE == 0 ? uint(STAGE) : min(uint(STAGE), PIECES - first);
  if (first > 0) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
  UNROLL
  for (uint t = 0; t < TOKENS; t++) {
    const device float* values = x + size_t(entry[2 + t]) * COLS + first * 32;
    UNROLL
    for (uint done = 0; done < STAGE * 8; done += THREADS) {
      const uint i = done + index;
      if (i < count * 8) {
        staged[(t * STAGE + i / 8) * STRIDE + i % 8] = load_four(values + 4 * i);
      }
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  UNROLL
  for (uint done = 0; done < STAGE; done += LANES) {
    const uint piece = done + lane;
    if (PIECES % STAGE != 0 && piece >= count) {
      break;
    }
    Piece decoded[TILE];
    UNROLL
    for (uint r = 0; r < TILE; r++) {
      decoded[r] = DECODE(blocks[r] + done / BLOCK_PIECES * BLOCK_BYTES, lane % BLOCK_PIECES, book, 0.0f, 0.0f);
    }
    // SCALED_RUNS runs share a scale and a bias, which are applied to their sums.
    float unscaled[TILE][TOKENS];
    float totals[TOKENS];
    UNROLL
    for (uint run = 0; run < 4; run++) {
      const bool opens = run % SCALED_RUNS == 0;
      UNROLL
      for (uint t = 0; t < TOKENS; t++) {
        const float4 low = staged[(t * STAGE + piece) * STRIDE + 2 * run];
        const float4 high = staged[(t * STAGE + piece) * STRIDE + 2 * run + 1];
        const float4 ones = float4(1.0f, 1.0f, 1.0f, 1.0f);
        totals[t] = add_products(ones, high, add_products(ones, low, opens ? 0.0f : totals[t]));
        UNROLL
        for (uint r = 0; r < TILE; r++) {
          const Eight weights = decoded[r].values[run];
          const float so_far = add_products(weights.low, low, opens ? 0.0f : unscaled[r][t]);
          unscaled[r][t] = add_products(weights.high, high, so_far);
          if ((run + 1) % SCALED_RUNS == 0) {
            const float scaled = fma(decoded[r].scales[run], unscaled[r][t], sums[r][t]);
            sums[r][t] = HAS_BIAS != 0 ? fma(decoded[r].biases[run], totals[t], scaled) : scaled;
          }
        }
      }
    }
  }
  UNROLL
  for (uint r = 0; r < TILE; r++) {
    blocks[r] += STAGE / BLOCK_PIECES * BLOCK_BYTES;
  }
}

UNROLL
for (uint t = 0; t < TOKENS; t++) {
  UNROLL
  for (uint r = 0; r < TILE; r++) {
    UNROLL
    for (uint distance = LANES / 2; distance > 0; distance /= 2) {
      sums[r][t] += simd_shuffle_xor(sums[r][t], ushort(distance));
    }
    sums[r][t] *= UNIT;
  }
  UNROLL
  for (uint r = 0; r < TILE; r += MATRICES) {
    const uint row = first_row + r / MATRICES;
    if (lane == 0 && row < rows) {
      const float value = GATED != 0 ? swiglu(sums[r][t], sums[r + MATRICES - 1][t]) : sums[r][t];
      y[size_t(task * TOKENS + t) * rows + row] = value;
    }
  }
}
