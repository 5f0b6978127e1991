// Exact top-k by radix selection. A query's scores are cut into chunks, one for each threadgroup of 256 threads.
//
// The cut is the place of the last score that is chosen. Four launches of count_digits find it a byte at a time, and
// emit_positions writes out what lies before it. A launch leaves a record for each chunk: how many of the scores
// that match the cut so far have each value of the next byte, then the fields of the cut that it began with.

#define DIGITS 256
#define RECORD (DIGITS + 3)

struct RadixCut {
  uint prefix;  // the bytes found so far
  uint wanted;  // how many of the scores that match the prefix are chosen
  uint better;  // scores in earlier chunks that beat the prefix
  uint tied;    // scores in earlier chunks that match it
};

// Higher scores have lower places, and -0.0 has the place of 0.0.
METAL_FUNC uint place_of(float score) {
  const uint bits = as_type<uint>(score);
  return bits > 0x80000000u ? bits : ~bits & 0x7FFFFFFFu;
}

// A chunk's first position and its end, among those that its query sees.
METAL_FUNC uint2 chunk_bounds(uint chunk, uint chunks, uint visible) {
  const uint span = (visible + chunks - 1) / chunks;
  return uint2(chunk * span, min((chunk + 1) * span, visible));
}

// The sums of a and of b over the threads before this one, then over all threads. `scratch` has 16 words.
METAL_FUNC uint4 scan_threadgroup(uint a, uint b, uint index, threadgroup uint* scratch) {
  uint4 sums = uint4(simd_prefix_exclusive_sum(a), simd_prefix_exclusive_sum(b), 0u, 0u);
  if (index % 32 == 31) {
    scratch[index / 32] = sums.x + a;
    scratch[8 + index / 32] = sums.y + b;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL
  for (uint s = 0; s < 8; s++) {
    sums.x += s < index / 32 ? scratch[s] : 0u;
    sums.y += s < index / 32 ? scratch[8 + s] : 0u;
    sums.z += scratch[s];
    sums.w += scratch[8 + s];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return sums;
}

// The cut with one more byte, from a query's records. Each thread stands for one digit. `scratch` has 20 words.
template <int MAX_CHUNKS>
METAL_FUNC RadixCut narrow_cut(
    const device uint* records, uint chunk, uint chunks, uint digit, threadgroup uint* scratch) {
  const device uint* old = records + chunk * RECORD + DIGITS;
  const uint prefix = old[0];
  const uint wanted = old[1];
  const uint better = old[2];
  uint everywhere = 0;
  uint earlier = 0;
  UNROLL
  for (uint c = 0; c < MAX_CHUNKS; c++) {
    const uint count = c < chunks ? records[c * RECORD + digit] : 0u;
    everywhere += count;
    earlier += c < chunk ? count : 0u;
  }
  const uint4 ahead = scan_threadgroup(everywhere, earlier, digit, scratch);
  if (ahead.x < wanted && wanted <= ahead.x + everywhere) {
    scratch[16] = prefix << 8 | digit;
    scratch[17] = wanted - ahead.x;
    scratch[18] = better + ahead.y;
    scratch[19] = earlier;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const RadixCut cut = {scratch[16], scratch[17], scratch[18], scratch[19]};
  return cut;
}
