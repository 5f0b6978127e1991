// y = the matrix's weights as float32. Each thread decodes one piece of 32 columns.
// table: the number of pieces, and the matrix's offset in bytes.

constexpr uint BLOCK_PIECES = BLOCK_COLUMNS / 32;
threadgroup uint2 entries[CODEBOOK_PAIRS];

const Codebook book = copy_codebook<CODEBOOK_PAIRS, THREADS>(codebook, entries, thread_index_in_threadgroup);
threadgroup_barrier(mem_flags::mem_threadgroup);

const uint piece = thread_position_in_grid.x;
if (piece < table[0]) {
  const Bytes block = (Bytes)w + table[1] + size_t(piece / BLOCK_PIECES) * BLOCK_BYTES;
  const Piece decoded = DECODE(block, piece % BLOCK_PIECES, book, 0.0f, 0.0f);
  device packed_float4* out = (device packed_float4*)y + size_t(piece) * 8;
  UNROLL
  for (uint i = 0; i < 8; i++) {
    const float4 v = i % 2 == 0 ? decoded.values[i / 2].low : decoded.values[i / 2].high;
    const float scale = decoded.scales[i / 2] * UNIT;
    const float bias = decoded.biases[i / 2];
    out[i] = float4(fma(v.x, scale, bias), fma(v.y, scale, bias), fma(v.z, scale, bias), fma(v.w, scale, bias));
  }
}
