// Norms and rotates queries and keys, and writes keys and values into the pool.
// group_x is the row; each warp takes one of its query, key or value heads.
constexpr int HEADS = QUERIES + 2 * KV, PAIRS = ROTATED / 2;
const int head = group_y * WARPS + warp;
if (head >= HEADS) return;
const long row = group_x, slot = slots[group_x];
const bool is_query = head < QUERIES, is_value = head >= QUERIES + KV;
if (slot < 0 && !is_query) return;

const DEVICE T* from = qkv + (row * HEADS + head) * SIZE;
DEVICE T* to = is_query ? queries + (row * QUERIES + head) * SIZE
                        : (DEVICE T*)pool + (slot * 2 * KV + head - QUERIES) * SIZE;
if (is_value) {
  for (int i = lane; i < SIZE; i += 32) to[i] = from[i];
  return;
}

float scale = 1.0f;
if (NORMED) {
  float squares = 0.0f;
  for (int i = lane; i < SIZE; i += 32) squares += float(from[i]) * float(from[i]);
  scale = RSQRT(LANE_SUM(squares) / SIZE + EPSILON);
}
#define ELEMENT(i) \
  (float(from[i]) * (NORMED ? scale * float(is_query ? query_norm[i] : key_norm[i]) : 1.0f))

for (int i = lane; i < PAIRS; i += 32) {
  const float low = ELEMENT(i), high = ELEMENT(i + PAIRS);
  const float cosine = float(cosines[row * PAIRS + i]), sine = float(sines[row * PAIRS + i]);
  to[i] = T(low * cosine - high * sine);
  to[i + PAIRS] = T(high * cosine + low * sine);
}
for (int i = ROTATED + lane; i < SIZE; i += 32) to[i] = T(ELEMENT(i));
#undef ELEMENT
