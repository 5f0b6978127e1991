// One step of the selection in radix.h: counts byte number BYTE, from the top, of the scores that match the cut.
// scores [tokens, positions], previous [tokens, chunks, RECORD] (unread for the first byte) -> records, likewise.

threadgroup atomic_uint counts[DIGITS];
threadgroup uint scratch[20];

const uint index = thread_index_in_threadgroup;
const uint chunk = threadgroup_position_in_grid.x;
const uint chunks = threadgroups_per_grid.x;
const uint token = threadgroup_position_in_grid.y;
const uint positions = uint(scores_shape[1]);
const size_t row = size_t(token) * positions;
const uint2 bounds = chunk_bounds(chunk, chunks, positions - uint(scores_shape[0]) + token + 1);

atomic_store_explicit(&counts[index], 0u, memory_order_relaxed);
RadixCut cut = {0u, uint(COUNT), 0u, 0u};
if (BYTE > 0) {
  cut = narrow_cut<MAX_CHUNKS>(previous + token * chunks * RECORD, chunk, chunks, index, scratch);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint first = bounds.x + index; first < bounds.y; first += DIGITS * TILE) {
  uint leading[TILE];
  UNROLL
  for (uint i = 0; i < TILE; i++) {
    leading[i] = place_of(scores[row + min(first + i * DIGITS, bounds.y - 1)]) >> (24 - 8 * BYTE);
  }
  UNROLL
  for (uint i = 0; i < TILE; i++) {
    if (first + i * DIGITS < bounds.y && leading[i] >> 8 == cut.prefix) {
      atomic_fetch_add_explicit(&counts[leading[i] % DIGITS], 1u, memory_order_relaxed);
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

device uint* record = records + (token * chunks + chunk) * RECORD;
record[index] = atomic_load_explicit(&counts[index], memory_order_relaxed);
if (index == 0) {
  record[DIGITS] = cut.prefix;
  record[DIGITS + 1] = cut.wanted;
  record[DIGITS + 2] = cut.better;
}
