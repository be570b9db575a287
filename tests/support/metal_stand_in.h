// As much of Metal as our kernels use, for a C++ compiler. It includes nothing, and leaves the
// threads to metal_threads.cpp, so that each of the many kernels compiles quickly.
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned int uint32_t;
typedef int int32_t;
typedef signed char int8_t;
struct uint3 {
  uint x, y, z;
};

// As in Metal, nothing narrows to these two without a cast.
struct bfloat16_t {
  ushort bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float x) {
    uint wide;
    __builtin_memcpy(&wide, &x, 4);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    uint wide = uint(bits) << 16;
    float x;
    __builtin_memcpy(&x, &wide, 4);
    return x;
  }
};

struct float16_t {
  _Float16 value;
  float16_t() = default;
  explicit float16_t(float x) : value(_Float16(x)) {}
  explicit operator float() const { return float(value); }
};

namespace stand_in {

constexpr int LANES = 32;
extern uint current;
extern uint3 group;

void barrier(int line);
// What every lane of this thread's SIMD group has offered.
const float* exchange(float value, int line);
// Returns what went wrong, if anything did.
const char* dispatch(uint groups_x, uint groups_y, uint threads, void (*run)(void**), void** buffers);

}  // namespace stand_in

namespace metal {

enum class mem_flags { mem_device, mem_threadgroup };

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  stand_in::barrier(line);
}

inline float simd_shuffle_xor(float x, ushort mask, int line = __builtin_LINE()) {
  const float* all = stand_in::exchange(x, line);
  return all[stand_in::current % stand_in::LANES ^ mask];
}

inline float simd_shuffle(float x, ushort lane, int line = __builtin_LINE()) {
  return stand_in::exchange(x, line)[lane];
}

inline float simd_sum(float x, int line = __builtin_LINE()) {
  const float* all = stand_in::exchange(x, line);
  float sum = 0;
  for (int lane = 0; lane < stand_in::LANES; lane++) sum += all[lane];
  return sum;
}

inline float simd_max(float x, int line = __builtin_LINE()) {
  const float* all = stand_in::exchange(x, line);
  for (int lane = 0; lane < stand_in::LANES; lane++) x = all[lane] > x || x != x ? all[lane] : x;
  return x;
}

// A template, so that mixed types are refused, as Metal finds them ambiguous.
template <typename Number>
Number max(Number a, Number b) {
  return a > b ? a : b;
}

template <typename Number>
Number min(Number a, Number b) {
  return a < b ? a : b;
}

inline float rint(float x) { return __builtin_rintf(x); }

namespace fast {
inline float exp(float x) { return __builtin_expf(x); }
}  // namespace fast

namespace precise {
inline float log(float x) { return __builtin_logf(x); }
inline float rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
}  // namespace precise

}  // namespace metal

using namespace metal;

#define device
// A pointer into `constant` memory does not convert to a `device` one; nor does a volatile one.
#define constant volatile
#define threadgroup static
// Apple's GPUs have no double, and the rest are Metal's own words.
#pragma GCC poison double half thread vertex fragment sampler texture
#pragma GCC diagnostic error "-Wdouble-promotion"
