// scores[token, position] = sum_h weights[token, h] * relu(q[token, h] . keys[position]).
// The queries are the last positions, and the keys after a query's own score -inf.
// LANES lanes share TILE keys and divide the heads among them, so each value that a lane loads is used several times.

constexpr int OWN_HEADS = HEADS / LANES;
threadgroup float4 query[DIM / 4 * HEADS];  // [DIM / 4, HEADS]: neighbouring lanes read neighbouring addresses

const int positions = keys_shape[0];
const int token = int(threadgroup_position_in_grid.y);
const int own_position = positions - q_shape[0] + token;
const int lane = int(thread_position_in_grid.x % LANES);
const int first = int(thread_position_in_grid.x / LANES) * TILE;

for (int i = int(thread_index_in_threadgroup); i < DIM / 4 * HEADS; i += THREADS) {
  query[i] = load_four(q + (token * HEADS + i % HEADS) * DIM + i / HEADS * 4);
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

for (int d = 0; d < DIM / 4; d += DEPTH) {
  float4 key[DEPTH][TILE];
  UNROLL
  for (int i = 0; i < DEPTH * TILE; i++) {
    key[i % DEPTH][i / DEPTH] = load_four(keys + starts[i / DEPTH] + 4 * (d + i % DEPTH));
  }
  UNROLL
  for (int i = 0; i < DEPTH; i++) {
    UNROLL
    for (int h = 0; h < OWN_HEADS; h++) {
      const float4 head = query[(d + i) * HEADS + h * LANES + lane];
      UNROLL
      for (int k = 0; k < TILE; k++) {
        dots[k][h] = add_products(head, key[i][k], dots[k][h]);
      }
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
  score = sum_over_lanes<LANES>(score);
  if (lane == 0 && first + k < positions) {
    scores[size_t(token) * positions + first + k] = first + k <= own_position ? score : -INFINITY;
  }
}
