// Attention of one row over one span of its tokens, read from the pages where they lie.
// group_y is the span; group_x picks TOGETHER query heads that share a KV head, and so its loads.
// A team of TEAM lanes takes one token at a time and keeps a running softmax of its own.
// With `order`, each warp has a span of its own instead: the same tokens, for neighbouring rows.
// For each head the result is the weighted sum of values, the top score and the total weight.
using Packed = Pack<T, PACK>;
constexpr int PACKS = SIZE / PACK, SHARE = (PACKS + TEAM - 1) / TEAM, OWN = SHARE * PACK;
constexpr int TEAMS = 32 / TEAM, AHEAD = SHARE > 1 ? 2 : 4;
#ifdef HAS_ORDER
constexpr int SPAN_WARPS = 1;
const int span = order[group_y * WARPS + warp], span_warp = 0;
#else
SHARED float warp_results[WARPS][TOGETHER][SIZE + 2];
constexpr int SPAN_WARPS = WARPS;
const int span = group_y, span_warp = warp;
#endif

const int row = spans[span * 4], table_start = spans[span * 4 + 1];
const int first = spans[span * 4 + 2], end = spans[span * 4 + 3];
if (first >= end) return;
const int head = group_x * TOGETHER, kv_head = head / (QUERIES / KV);
const int team = lane / TEAM, member = lane % TEAM;

// Where a head does not fill the team, spare lanes load its last pack against a query of zeros.
int packs[SHARE];
float query[TOGETHER][OWN], sum[TOGETHER][OWN], top[TOGETHER], weight[TOGETHER];
UNROLL for (int s = 0; s < SHARE; s++) {
  const bool is_spare = s * TEAM + member >= PACKS;
  packs[s] = is_spare ? PACKS - 1 : s * TEAM + member;
  UNROLL for (int h = 0; h < TOGETHER; h++) {
    const long at = (long(row) * QUERIES + head + h) * PACKS + packs[s];
    const Packed loaded = ((const DEVICE Packed*)queries)[at];
    UNROLL for (int i = 0; i < PACK; i++) {
      query[h][s * PACK + i] = is_spare ? 0.0f : float(loaded.at[i]) * SCALE;
      sum[h][s * PACK + i] = 0.0f;
    }
    top[h] = LOWEST;
    weight[h] = 0.0f;
  }
}

for (int start = first + span_warp * TEAMS * AHEAD; start < end; start += SPAN_WARPS * TEAMS * AHEAD) {
  Packed keys[AHEAD][SHARE], values[AHEAD][SHARE];
  UNROLL for (int a = 0; a < AHEAD; a++) {
    // Past the end, load the last token again: other rows of the pool may hold anything.
    const int wanted = start + a * TEAMS + team, token = wanted < end ? wanted : end - 1;
    const long slot = SLOT(pages, table_start, token, PAGE);
#ifdef CODED
    const DEVICE int8_t* from = pool + slot * CODED_ROW;
    UNROLL for (int s = 0; s < SHARE; s++) {
      keys[a][s] = read_codes<T, PACK, 2 * KV, SIZE>(from, kv_head, packs[s]);
      values[a][s] = read_codes<T, PACK, 2 * KV, SIZE>(from, KV + kv_head, packs[s]);
    }
#else
    const DEVICE Packed* from = (const DEVICE Packed*)pool + (slot * 2 * KV + kv_head) * PACKS;
    UNROLL for (int s = 0; s < SHARE; s++) {
      keys[a][s] = from[packs[s]];
      values[a][s] = from[KV * PACKS + packs[s]];
    }
#endif
  }

  UNROLL for (int h = 0; h < TOGETHER; h++) {
    float scores[AHEAD], new_top = top[h];
    UNROLL for (int a = 0; a < AHEAD; a++) {
      float dot = 0.0f;
      UNROLL for (int i = 0; i < OWN; i++) {
        dot += query[h][i] * float(keys[a][i / PACK].at[i % PACK]);
      }
      UNROLL for (int mask = TEAM / 2; mask > 0; mask /= 2) dot += LANE_XOR(dot, mask);
      scores[a] = start + a * TEAMS + team < end ? dot : LOWEST;
      new_top = MAX(new_top, scores[a]);
    }
    // A team that has met no token yet gathers rubbish, which the first real top fades to zero.
    const float fade = EXP(top[h] - new_top);
    top[h] = new_top;
    weight[h] *= fade;
    UNROLL for (int i = 0; i < OWN; i++) sum[h][i] *= fade;
    UNROLL for (int a = 0; a < AHEAD; a++) {
      const float part = EXP(scores[a] - new_top);
      weight[h] += part;
      UNROLL for (int i = 0; i < OWN; i++) {
        sum[h][i] += part * float(values[a][i / PACK].at[i % PACK]);
      }
    }
  }
}

// Join the teams of each warp.
#ifdef HAS_ORDER
#define RESULT(h) (partials + (long(span) * QUERIES + head + h) * (SIZE + 2))
#else
#define RESULT(h) warp_results[warp][h]
#endif
UNROLL for (int h = 0; h < TOGETHER; h++) {
  const float warp_top = LANE_MAX(top[h]), fade = EXP(top[h] - warp_top);
  const float warp_weight = LANE_SUM(member == 0 ? weight[h] * fade : 0.0f);
  UNROLL for (int i = 0; i < OWN; i++) {
    float joined = sum[h][i] * fade;
    UNROLL for (int mask = TEAM; mask < 32; mask *= 2) joined += LANE_XOR(joined, mask);
    const int at = (i / PACK * TEAM + member) * PACK + i % PACK;
    if (team == 0 && at < SIZE) RESULT(h)[at] = joined;
  }
  if (lane == 0) {
    RESULT(h)[SIZE] = warp_top;
    RESULT(h)[SIZE + 1] = warp_weight;
  }
}
#undef RESULT

#ifndef HAS_ORDER
// Join the warps.
BARRIER();
for (int h = warp; h < TOGETHER; h += WARPS) {
  float span_top = LOWEST, fades[WARPS];
  UNROLL for (int w = 0; w < WARPS; w++) span_top = MAX(span_top, warp_results[w][h][SIZE]);
  UNROLL for (int w = 0; w < WARPS; w++) fades[w] = EXP(warp_results[w][h][SIZE] - span_top);
  DEVICE float* to = partials + (long(span) * QUERIES + head + h) * (SIZE + 2);
  for (int i = lane; i < SIZE + 2; i += 32) {
    float joined = 0.0f;
    UNROLL for (int w = 0; w < WARPS; w++) joined += fades[w] * warp_results[w][h][i];
    to[i] = i == SIZE ? span_top : joined;
  }
}
#endif
