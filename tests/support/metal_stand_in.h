// As much of Metal as our kernels use, for a C++ compiler. Each thread is a fibre, so SIMD
// operations, barriers and group memory behave as on a GPU. A SIMD group runs as far as it can
// before the next one starts, which makes a missing barrier show.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

typedef unsigned int uint;
typedef unsigned short ushort;
struct uint3 {
  uint x, y, z;
};

// As in Metal, nothing narrows to these two without a cast.
struct bfloat16_t {
  uint16_t bits;
  bfloat16_t() = default;
  explicit bfloat16_t(float x) {
    uint32_t wide;
    std::memcpy(&wide, &x, 4);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float x;
    std::memcpy(&x, &wide, 4);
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

constexpr int LANES = 32, STACK_BYTES = 64 * 1024;
enum Wait { NOTHING, LANE_OPERATION, GROUP_BARRIER, FINISHED };

struct Fibre {
  ucontext_t start;
  jmp_buf resume;
  bool started;
  Wait wait;
  int line;
  float offered, received[LANES];
};

inline std::vector<Fibre> fibres;
inline std::vector<char> stacks;
inline std::function<void()> body;
inline jmp_buf scheduler;
inline uint current;
inline uint3 group;

inline void pause(Wait wait, int line) {
  fibres[current].wait = wait;
  fibres[current].line = line;
  if (!_setjmp(fibres[current].resume)) _longjmp(scheduler, 1);
}

inline const float* exchange(float value, int line) {
  fibres[current].offered = value;
  pause(LANE_OPERATION, line);
  return fibres[current].received;
}

inline void enter() {
  for (;;) {
    body();
    pause(FINISHED, 0);
  }
}

__attribute__((noinline)) inline void run_fibre(uint number) {
  current = number;
  if (_setjmp(scheduler)) return;
  Fibre& fibre = fibres[current];
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true;
  getcontext(&fibre.start);
  fibre.start.uc_stack = {&stacks[current * STACK_BYTES], 0, STACK_BYTES};
  makecontext(&fibre.start, enter, 0);
  setcontext(&fibre.start);
}

inline bool wait_alike(uint first, uint count) {
  for (uint i = first; i < first + count; i++) {
    if (fibres[i].wait != fibres[first].wait || fibres[i].line != fibres[first].line) return false;
  }
  return true;
}

inline const char* run_group(uint threads) {
  do {
    for (uint first = 0; first < threads; first += LANES) {
      do {
        for (uint lane = 0; lane < LANES; lane++) run_fibre(first + lane);
        if (!wait_alike(first, LANES)) return "the lanes of a SIMD group parted at a joint operation";
        for (uint to = 0; to < LANES && fibres[first].wait == LANE_OPERATION; to++) {
          for (uint from = 0; from < LANES; from++) {
            fibres[first + to].received[from] = fibres[first + from].offered;
          }
        }
      } while (fibres[first].wait == LANE_OPERATION);
    }
    if (!wait_alike(0, threads)) return "only some threads reached a barrier";
  } while (fibres[0].wait == GROUP_BARRIER);
  return nullptr;
}

// Returns what went wrong, if anything did.
inline const char* dispatch(uint groups_x, uint groups_y, uint threads, std::function<void()> run) {
  body = run;
  fibres.assign(threads, Fibre{});
  stacks.resize(threads * STACK_BYTES);
  for (group.y = 0; group.y < groups_y; group.y++) {
    for (group.x = 0; group.x < groups_x; group.x++) {
      if (const char* fault = run_group(threads)) return fault;
    }
  }
  return nullptr;
}

}  // namespace stand_in

namespace metal {

enum class mem_flags { mem_threadgroup };

inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) {
  stand_in::pause(stand_in::GROUP_BARRIER, line);
}

inline float simd_shuffle_xor(float x, ushort mask, int line = __builtin_LINE()) {
  const float* all = stand_in::exchange(x, line);
  return all[stand_in::current % stand_in::LANES ^ mask];
}

inline float simd_sum(float x, int line = __builtin_LINE()) {
  const float* all = stand_in::exchange(x, line);
  float sum = 0;
  for (int lane = 0; lane < stand_in::LANES; lane++) sum += all[lane];
  return sum;
}

inline float simd_max(float x, int line = __builtin_LINE()) {
  const float* all = stand_in::exchange(x, line);
  for (int lane = 0; lane < stand_in::LANES; lane++) x = std::fmax(x, all[lane]);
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

namespace fast {
inline float exp(float x) { return std::exp(x); }
}  // namespace fast

namespace precise {
inline float log(float x) { return std::log(x); }
inline float rsqrt(float x) { return 1 / std::sqrt(x); }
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
