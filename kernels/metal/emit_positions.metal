// The last step of the selection in radix.h: every position that beats the cut, and the lowest of those that tie.
// scores [tokens, positions], previous [tokens, chunks, RECORD] -> chosen [tokens, COUNT], ascending.

threadgroup uint scratch[20];

const uint index = thread_index_in_threadgroup;
const uint chunk = threadgroup_position_in_grid.x;
const uint chunks = threadgroups_per_grid.x;
const uint token = threadgroup_position_in_grid.y;
const uint positions = uint(scores_shape[1]);
const size_t row = size_t(token) * positions;
const uint2 bounds = chunk_bounds(chunk, chunks, positions - uint(scores_shape[0]) + token + 1);

RadixCut cut = narrow_cut<MAX_CHUNKS>(previous + token * chunks * RECORD, chunk, chunks, index, scratch);

for (uint start = bounds.x; start < bounds.y; start += DIGITS * TILE) {
  const uint first = start + index * TILE;
  uint beats = 0;  // a bit for each of this thread's positions
  uint ties = 0;
  UNROLL
  for (uint i = 0; i < TILE; i++) {
    const uint place = place_of(scores[row + min(first + i, bounds.y - 1)]);
    const uint bit = first + i < bounds.y ? 1u << i : 0u;
    beats |= place < cut.prefix ? bit : 0u;
    ties |= place == cut.prefix ? bit : 0u;
  }
  const uint4 sums = scan_threadgroup(popcount(beats), popcount(ties), index, scratch);
  for (uint left = beats | ties; left != 0; left &= left - 1) {
    const uint i = ctz(left);
    const uint lower = (1u << i) - 1u;
    const uint better = cut.better + sums.x + popcount(beats & lower);
    const uint tied = cut.tied + sums.y + popcount(ties & lower);
    if ((beats >> i & 1u) != 0 || tied < cut.wanted) {
      chosen[size_t(token) * COUNT + better + min(tied, cut.wanted)] = int(first + i);
    }
  }
  cut.better += sums.z;
  cut.tied += sums.w;
}
