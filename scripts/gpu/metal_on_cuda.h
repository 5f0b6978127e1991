// The part of Metal that the kernels use, in CUDA. Warps and SIMD groups both have 32 lanes.

#include <cuda_fp16.h>

#define METAL_FUNC __device__ __forceinline__
#undef INFINITY
#define INFINITY __int_as_float(0x7F800000)

typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;
typedef unsigned int uint32_t;
typedef int int32_t;
typedef half float16_t;

// CUDA has no wide load without alignment. These arrays are aligned, and the tests on the CPU cover those that are not.
typedef float4 packed_float4;
typedef uint2 packed_half4;

// Blocks really are aligned to 2 bytes only, so this takes four loads.
struct packed_ushort4 { ushort x, y, z, w; };
#define ushort4(values) (values)

METAL_FUNC float4 make_float4(float4 values) { return values; }

METAL_FUNC float4 make_float4(packed_half4 bits) {
  const float2 low = __half22float2(*(const half2*)&bits.x);
  const float2 high = __half22float2(*(const half2*)&bits.y);
  return make_float4(low.x, low.y, high.x, high.y);
}

#define float2(halves) __half22float2(halves)
#define float4(...) make_float4(__VA_ARGS__)
#define uint2(...) make_uint2(__VA_ARGS__)
#define uint4(...) make_uint4(__VA_ARGS__)
#define half4(bits) (bits)

template <typename To, typename From>
METAL_FUNC To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

METAL_FUNC uint popcount(uint bits) { return __popc(bits); }
METAL_FUNC uint ctz(uint bits) { return __clz(__brev(bits)); }
METAL_FUNC float simd_shuffle_xor(float value, ushort mask) { return __shfl_xor_sync(~0u, value, mask); }

METAL_FUNC float simd_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += simd_shuffle_xor(value, distance);
  return value;
}

METAL_FUNC uint simd_prefix_exclusive_sum(uint value) {
  uint sum = value;
  for (uint distance = 1; distance < 32; distance *= 2) {
    const uint below = __shfl_up_sync(~0u, sum, distance);
    sum += threadIdx.x % 32 >= distance ? below : 0u;
  }
  return sum - value;
}

#define threadgroup_barrier(flags) __syncthreads()

typedef uint atomic_uint;
#define atomic_store_explicit(address, value, order) (*(address) = (value))
#define atomic_load_explicit(address, order) (*(address))
#define atomic_fetch_add_explicit(address, value, order) atomicAdd(address, value)
