#define DEVICE
#define FUNCTION __device__ inline
#define BFLOAT __nv_bfloat16
#define SHARED __shared__
#define BARRIER() __syncthreads()
#define UNROLL _Pragma("unroll")
#define EXP(x) __expf(x)
#define LOG(x) logf(x)
#define RSQRT(x) rsqrtf(x)
#define ROUND(x) rintf(x)
#define MAX(a, b) fmaxf(a, b)
#define MIN(a, b) fminf(a, b)
#define LANE_XOR(x, mask) __shfl_xor_sync(~0u, x, mask)

__device__ inline float LANE_SUM(float x) {
  UNROLL for (int mask = 16; mask; mask >>= 1) x += LANE_XOR(x, mask);
  return x;
}

__device__ inline float LANE_MAX(float x) {
  UNROLL for (int mask = 16; mask; mask >>= 1) x = MAX(x, LANE_XOR(x, mask));
  return x;
}

// Inside the kernel:
const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
const int group_x = blockIdx.x, group_y = blockIdx.y;
