// Norms and rotates queries and keys, and writes keys and values into the pool.
// group_x is the row; each warp takes one of its query, key or value heads.
constexpr int HEADS = QUERIES + (PROJECTIONS ? 2 * KV : 0), PAIRS = ROTATED / 2;
const int head = group_y * WARPS + warp;
if (head >= HEADS) return;
const long row = group_x, slot = slots[group_x];
const bool is_query = head < QUERIES, is_value = head >= QUERIES + KV;
if (slot < 0 && !is_query) return;

const int source = is_value && PROJECTIONS == 1 ? head - KV : head;
const DEVICE T* from = qkv + row * WIDTH + source * SIZE;
DEVICE T* to = is_query ? queries + (row * QUERIES + head) * SIZE
                        : (DEVICE T*)pool + (slot * 2 * KV + head - QUERIES) * SIZE;

float scale = 1.0f;
#ifdef HAS_QUERY_NORM
if (!is_value || NORMS_VALUES) {
  float squares = 0.0f;
  for (int i = lane; i < SIZE; i += 32) squares += float(from[i]) * float(from[i]);
  scale = RSQRT(LANE_SUM(squares) / SIZE + EPSILON);
}
#define ELEMENT(i) (float(from[i]) * scale * float(is_query ? query_norm[i] : key_norm[i]))
#else
#define ELEMENT(i) float(from[i])
#endif

if (is_value) {
  for (int i = lane; i < SIZE; i += 32) to[i] = T(float(from[i]) * scale);
  return;
}
#ifdef HAS_COSINES
for (int i = lane; i < PAIRS; i += 32) {
  const float low = ELEMENT(i), high = ELEMENT(i + PAIRS);
  const float cosine = float(cosines[row * PAIRS + i]), sine = float(sines[row * PAIRS + i]);
  to[i] = T(low * cosine - high * sine);
  to[i + PAIRS] = T(high * cosine + low * sine);
}
#endif
for (int i = 2 * PAIRS + lane; i < SIZE; i += 32) to[i] = T(ELEMENT(i));
#undef ELEMENT
