// scores[token, position] = sum_h weights[token, h] * relu(q[token, h] . keys[position]).
// The queries are the last positions, and the keys after a query's own score -inf.
// LANES lanes share TILE keys and divide the heads among them, so each value that a lane loads is used several times.

constexpr int OWN_HEADS = HEADS / LANES;
constexpr int FOURS = DIM / 4;
threadgroup float4 query[HEADS * (FOURS + 1)];  // the gap after each head spreads the lanes over the memory's banks

const int positions = keys_shape[0];
const int token = int(threadgroup_position_in_grid.y);
const int own_position = positions - q_shape[0] + token;
const int lane = int(thread_position_in_grid.x % LANES);
const int first = int(thread_position_in_grid.x / LANES) * TILE;

for (int i = int(thread_index_in_threadgroup); i < HEADS * FOURS; i += THREADS) {
  query[i + i / FOURS] = load_four(q + token * HEADS * DIM + 4 * i);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Lanes past the last key repeat it, since all must take part in the sums.
size_t starts[TILE];
float dots[TILE][OWN_HEADS];
UNROLL
for (int k = 0; k < TILE; k++) {
  starts[k] = size_t(min(first + k, positions - 1)) * DIM;
  UNROLL
  for (int h = 0; h < OWN_HEADS; h++) {
    dots[k][h] = 0.0f;
  }
}

for (int d = 0; d < FOURS; d += 2) {
  float4 low[TILE];
  float4 high[TILE];
  UNROLL
  for (int k = 0; k < TILE; k++) {
    low[k] = load_four(keys + starts[k] + 4 * d);
    high[k] = load_four(keys + starts[k] + 4 * d + 4);
  }
  UNROLL
  for (int h = 0; h < OWN_HEADS; h++) {
    const float4 head_low = query[(h * LANES + lane) * (FOURS + 1) + d];
    const float4 head_high = query[(h * LANES + lane) * (FOURS + 1) + d + 1];
    UNROLL
    for (int k = 0; k < TILE; k++) {
      dots[k][h] = add_products(head_high, high[k], add_products(head_low, low[k], dots[k][h]));
    }
  }
}

UNROLL
for (int k = 0; k < TILE; k++) {
  float score = 0.0f;
  UNROLL
  for (int h = 0; h < OWN_HEADS; h++) {
    score = fma(weights[token * HEADS + h * LANES + lane], max(dots[k][h], 0.0f), score);
  }
  UNROLL
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    score += simd_shuffle_xor(score, ushort(distance));
  }
  if (lane == 0 && first + k < positions) {
    scores[size_t(token) * positions + first + k] = first + k <= own_position ? score : -INFINITY;
  }
}
