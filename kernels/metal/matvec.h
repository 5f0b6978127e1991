// Products of symmetric int4 or int8 rows with a few rows of float32. A piece is 16 columns, which share a scale.

// Every task of a launch has its own buffer, so that no launch binds a whole block of the slab.
#define WORDS_OF(task) \
  ((task) < 4 ? ((task) < 2 ? ((task) == 0 ? w0 : w1) : ((task) == 2 ? w2 : w3)) \
              : ((task) < 6 ? ((task) == 4 ? w4 : w5) : ((task) == 6 ? w6 : w7)))

// The code for one column of a piece, less its zero point, exactly. Converting an integer is slow on GPUs, so the
// code stays where it is, in the mantissa of the float 2^23, and one multiply-add takes away all that is not its value.
template <int BITS>
METAL_FUNC float code_value(const thread uint* piece, int column) {
  const uint two_to_23 = 0x4B000000u;
  const uint word = piece[column * BITS / 32];
  const uint source = (column * BITS % 32 < 16 ? word : word >> 16) | two_to_23;
  const int shift = column * BITS % 16;
  const float unit = 1.0f / float(1 << shift);
  const float raised = as_type<float>(source & (two_to_23 | (((1u << BITS) - 1u) << shift)));
  return fma(raised, unit, -(8388608.0f * unit + float(1 << (BITS - 1))));
}

// sums[r * TOKENS + t] = row (first_row + r) . x[starts[t]:], for r < TILE, in each of the LANES lanes that share
// those rows. The order of the additions depends on COLS and LANES alone.
template <int BITS, int GROUP, int SIGNED, int COLS, int TOKENS, int TILE, int LANES, int DEPTH>
METAL_FUNC void multiply_rows(
    const device uint* words,
    const device uint* offsets,  // of the codes and of the scales, in bytes
    int first_row,
    int lane,
    const device float* x,
    const thread size_t* starts,
    thread float* sums) {
  constexpr int PIECES = COLS / 16;
  constexpr int PAIRS = BITS / 4;  // of words in a piece; a pair is the widest load that the alignment allows
  constexpr int GROUPS = (COLS + GROUP - 1) / GROUP;
  constexpr uint FLIP = SIGNED ? 0x80808080u : 0u;
  const device uint2* codes = (const device uint2*)(words + offsets[0] / 4) + size_t(first_row) * (PIECES * PAIRS);
  const device float* scales = (const device float*)(words + offsets[1] / 4) + size_t(first_row) * GROUPS;

  UNROLL
  for (int i = 0; i < TILE * TOKENS; i++) {
    sums[i] = 0.0f;
  }
  for (int first = lane; first < PIECES; first += LANES * DEPTH) {
    uint piece[DEPTH][TILE][2 * PAIRS];
    float scale[DEPTH][TILE];
    UNROLL
    for (int d = 0; d < DEPTH; d++) {
      const int p = first + d * LANES;
      UNROLL
      for (int r = 0; r < TILE; r++) {
        UNROLL
        for (int i = 0; i < PAIRS; i++) {
          const uint2 pair = (codes + p * PAIRS)[r * PIECES * PAIRS + i];
          piece[d][r][2 * i] = pair.x ^ FLIP;
          piece[d][r][2 * i + 1] = pair.y ^ FLIP;
        }
        scale[d][r] = (scales + (GROUPS == 1 ? 0u : uint(p) / uint(GROUP / 16)))[r * GROUPS];
      }
    }
    UNROLL
    for (int d = 0; d < DEPTH; d++) {
      const device float* columns = x + (first + d * LANES) * 16;
      float unscaled[TILE * TOKENS];
      UNROLL
      for (int c = 0; c < 16; c += 4) {
        float4 weights[TILE];
        UNROLL
        for (int r = 0; r < TILE; r++) {
          weights[r] = float4(
              code_value<BITS>(piece[d][r], c),
              code_value<BITS>(piece[d][r], c + 1),
              code_value<BITS>(piece[d][r], c + 2),
              code_value<BITS>(piece[d][r], c + 3));
        }
        UNROLL
        for (int t = 0; t < TOKENS; t++) {
          const float4 values = load_four(columns + starts[t] + c);
          UNROLL
          for (int r = 0; r < TILE; r++) {
            unscaled[r * TOKENS + t] = add_products(weights[r], values, c == 0 ? 0.0f : unscaled[r * TOKENS + t]);
          }
        }
      }
      UNROLL
      for (int i = 0; i < TILE * TOKENS; i++) {
        sums[i] = fma(scale[d][i / TOKENS], unscaled[i], sums[i]);
      }
    }
  }
  UNROLL
  for (int i = 0; i < TILE * TOKENS; i++) {
    sums[i] = sum_over_lanes<LANES>(sums[i]);
  }
}
