// Products of symmetric int4 or int8 matrices with a few rows of float32.
//
// A SIMD group multiplies TILE rows of the matrix, and each of its lanes takes a piece of 16 columns, which share a
// scale. The threadgroup goes along the rows in stages of DEPTH pieces a lane, and fetches a stage of x once for all.

#define THREADS 128
#define PIECE_STRIDE 5  // a piece of x is four float4; the gap spreads neighbouring lanes over the memory's banks

// The code for one column of a piece, less its zero point, exactly. Converting an integer is slow on GPUs, so the
// code stays where it is, in the mantissa of the float 2^23, and one multiply-add takes away all that is not its value.
// The bits of 2^23 come at run time: given a constant, compilers repeat the OR for every code, not every half word.
template <int BITS>
METAL_FUNC float code_value(const thread uint* piece, int column, uint two_to_23) {
  const uint word = piece[column * BITS / 32];
  const uint source = (column * BITS % 32 < 16 ? word : word >> 16) | two_to_23;
  const int shift = column * BITS % 16;
  const float unit = 1.0f / float(1 << shift);
  const float raised = as_type<float>(source & (0x4B000000u | (((1u << BITS) - 1u) << shift)));
  return fma(raised, unit, -(8388608.0f * unit + float(1 << (BITS - 1))));
}

// Adds one piece of each of TILE rows, times the same columns of each token, to sums [TILE, TOKENS].
template <int BITS, int TOKENS, int TILE, int TOKEN_STRIDE>
METAL_FUNC void add_pieces(
    const thread uint* pieces,
    const thread float* scales,
    const threadgroup float4* x,
    uint two_to_23,
    thread float* sums) {
  float unscaled[TILE * TOKENS];
  UNROLL
  for (int c = 0; c < 16; c += 4) {
    float4 weights[TILE];
    UNROLL
    for (int r = 0; r < TILE; r++) {
      const thread uint* piece = pieces + r * (BITS / 2);
      weights[r] = float4(
          code_value<BITS>(piece, c, two_to_23),
          code_value<BITS>(piece, c + 1, two_to_23),
          code_value<BITS>(piece, c + 2, two_to_23),
          code_value<BITS>(piece, c + 3, two_to_23));
    }
    UNROLL
    for (int t = 0; t < TOKENS; t++) {
      const float4 values = x[t * TOKEN_STRIDE + c / 4];
      UNROLL
      for (int r = 0; r < TILE; r++) {
        unscaled[r * TOKENS + t] = add_products(weights[r], values, c == 0 ? 0.0f : unscaled[r * TOKENS + t]);
      }
    }
  }
  UNROLL
  for (int i = 0; i < TILE * TOKENS; i++) {
    sums[i] = fma(scales[i / TOKENS], unscaled[i], sums[i]);
  }
}

// sums[r * TOKENS + t] = row (first_row + r) . x[starts[t]:], in every lane. The whole threadgroup must call this.
// The order of the additions depends on COLS alone.
template <int BITS, int GROUP, int SIGNED, int COLS, int TOKENS, int TILE, int DEPTH>
METAL_FUNC void multiply_rows(
    const device uint* words,
    const device uint* offsets,  // of the codes and of the scales, in bytes
    uint first_row,
    const device float* x,
    const thread size_t* starts,
    threadgroup float4* staged,  // [TOKENS, DEPTH * 32, PIECE_STRIDE]
    uint index,
    uint two_to_23,
    thread float* sums) {
  constexpr uint PIECES = COLS / 16;
  constexpr uint STAGE = DEPTH * 32;
  constexpr bool RAGGED = PIECES % STAGE != 0;  // then lanes past the row's end load its last piece and ignore it
  constexpr uint PAIRS = BITS / 4;              // of words in a piece; a pair is the widest load that is aligned
  constexpr uint GROUPS = (COLS + GROUP - 1) / GROUP;
  constexpr uint FLIP = SIGNED != 0 ? 0x80808080u : 0u;
  const device uint2* codes = (const device uint2*)(words + offsets[0] / 4) + size_t(first_row) * (PIECES * PAIRS);
  const device float* all_scales = (const device float*)(words + offsets[1] / 4) + size_t(first_row) * GROUPS;
  const uint lane = index % 32;

  UNROLL
  for (int i = 0; i < TILE * TOKENS; i++) {
    sums[i] = 0.0f;
  }
  for (uint first = 0; first < PIECES; first += STAGE) {
    // Every load of the stage starts before the first barrier, so that their waits overlap.
    float4 fetched[DEPTH][TOKENS];
    uint pieces[DEPTH][TILE * PAIRS * 2];
    float scales[DEPTH][TILE];
    UNROLL
    for (uint d = 0; d < DEPTH; d++) {
      const uint column = (first + d * 32) * 16 + index * 4;
      UNROLL
      for (int t = 0; t < TOKENS; t++) {
        fetched[d][t] = load_four(x + starts[t] + (RAGGED ? min(column, uint(COLS - 4)) : column));
      }
      const uint piece = RAGGED ? min(first + d * 32 + lane, PIECES - 1) : first + d * 32 + lane;
      UNROLL
      for (uint i = 0; i < TILE * PAIRS; i++) {
        const uint2 pair = (codes + piece * PAIRS)[i / PAIRS * (PIECES * PAIRS) + i % PAIRS];
        pieces[d][2 * i] = pair.x ^ FLIP;
        pieces[d][2 * i + 1] = pair.y ^ FLIP;
      }
      UNROLL
      for (uint r = 0; r < TILE; r++) {
        scales[d][r] = (all_scales + (GROUPS == 1 ? 0u : piece / (GROUP / 16)))[r * GROUPS];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (uint d = 0; d < DEPTH; d++) {
      UNROLL
      for (uint t = 0; t < TOKENS; t++) {
        staged[(t * STAGE + d * 32 + index / 4) * PIECE_STRIDE + index % 4] = fetched[d][t];
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL
    for (uint d = 0; d < DEPTH; d++) {
      if (!RAGGED || first + d * 32 + lane < PIECES) {
        add_pieces<BITS, TOKENS, TILE, DEPTH * 32 * PIECE_STRIDE>(
            pieces[d], scales[d], staged + (d * 32 + lane) * PIECE_STRIDE, two_to_23, sums);
      }
    }
  }
  UNROLL
  for (int i = 0; i < TILE * TOKENS; i++) {
    sums[i] = simd_sum(sums[i]);
  }
}
