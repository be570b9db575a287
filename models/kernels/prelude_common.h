// A group is WARPS warps of 32 lanes. LANE_ operations span a warp; all its lanes must take part.

// Finite, so that subtracting it from itself gives no NaN.
#define LOWEST (-1e30f)

// Elements that move in one load or store.
template <typename E, int N>
struct alignas(sizeof(E) * N) Pack {
  E at[N];
};
