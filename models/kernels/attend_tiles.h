// Attention of up to 16 rows of one sequence over one span of its tokens, on the matrix units.
// group_y is the task. Each warp has one slice of one head, and a head's warps add up their scores.
// The results have the form that `attend` gives them.
using Eight = Pack<T, 8>;
constexpr int SLICES = SIZE / SLICE, KEY_LOADS = SLICE / 32, VALUE_LOADS = SLICE / 64;
static_assert(PAGE % 8 == 0, "a run of eight tokens must lie in one page");
const int head = (group_x * WARPS + warp) / SLICES, slice = warp % SLICES;
SHARED Pack<float, 4> slice_scores[SLICES > 1 ? WARPS : 1][4][32];
const int kv_head = head / (QUERIES / KV), line = lane / 4, part = lane % 4;
const int first_pack = slice * SLICE / 8, task = group_y * 7;
const int first_row = tasks[task], rows = tasks[task + 1], position = tasks[task + 2];
const int table_start = tasks[task + 3], span = tasks[task + 4];
const int first = tasks[task + 5], end = tasks[task + 6];

#ifdef CODED
#define STORED(slot, head, pack) read_codes<T, 8, 2 * KV, SIZE>(pool + (slot) * CODED_ROW, head, pack)
#else
#define STORED(slot, head, pack) \
  ((const DEVICE Eight*)pool)[((slot) * 2 * KV + (head)) * (SIZE / 8) + (pack)]
#endif
// Outside the span, load its nearest token: other rows of the pool may hold anything.
#define NEAREST(token) ((token) < first ? first : (token) < end ? (token) : end - 1)

// A lane works on rows `line` and `line + 8`.
Eight query[2][KEY_LOADS];
int earliest[2], latest[2];
float top[2] = {LOWEST, LOWEST}, weight[2] = {};
UNROLL for (int side = 0; side < 2; side++) {
  const int row = side * 8 + line < rows ? side * 8 + line : rows - 1;
  const long at = (long(first_row + row) * QUERIES + head) * (SIZE / 8) + first_pack + part;
  UNROLL for (int k = 0; k < KEY_LOADS; k++) query[side][k] = ((const DEVICE Eight*)queries)[at + k * 4];
  earliest[side] = WINDOW && position + row - WINDOW >= first ? position + row - WINDOW + 1 : first;
  latest[side] = position + row < end ? position + row : end - 1;
}

Pack<float, 4> sums[VALUE_LOADS][8] = {};
for (int start = first - first % 32; start < end; start += 32) {
  // The columns are so ordered that a lane gets the scores of the `part`th eight tokens.
  const int key_run = start + line / 2 * 8 + line % 2, own_run = start + part * 8;
  const long key_page = long(pages[table_start + NEAREST(key_run) / PAGE]) * PAGE;
  const long own_page = long(pages[table_start + NEAREST(own_run) / PAGE]) * PAGE;
  Pack<float, 4> scores[4] = {};
  UNROLL for (int n = 0; n < 4; n++) {
    const long slot = key_page + NEAREST(key_run + 2 * n) % PAGE;
    UNROLL for (int k = 0; k < KEY_LOADS; k++) {
      const Eight keys = STORED(slot, kv_head, first_pack + k * 4 + part);
      scores[n] = tile_product(scores[n], query[0][k], query[1][k], keys);
    }
  }

  if (SLICES > 1) {
    BARRIER();
    UNROLL for (int n = 0; n < 4; n++) slice_scores[warp][n][lane] = scores[n];
    BARRIER();
    UNROLL for (int n = 0; n < 4; n++) {
      scores[n] = slice_scores[warp - slice][n][lane];
      UNROLL for (int other = 1; other < SLICES; other++) {
        const Pack<float, 4> more = slice_scores[warp - slice + other][n][lane];
        UNROLL for (int i = 0; i < 4; i++) scores[n].at[i] += more.at[i];
      }
    }
  }

  Eight shares[2];
  UNROLL for (int side = 0; side < 2; side++) {
    Pack<float, 8> own;
    float new_top = top[side];
    UNROLL for (int i = 0; i < 8; i++) {
      const bool is_seen = own_run + i >= earliest[side] && own_run + i <= latest[side];
      own.at[i] = is_seen ? scores[i / 2].at[side * 2 + i % 2] * SCALE : LOWEST;
      new_top = MAX(new_top, own.at[i]);
    }
    UNROLL for (int mask = 1; mask < 4; mask *= 2) new_top = MAX(new_top, LANE_XOR(new_top, mask));
    // A row that has seen no token yet gathers rubbish, which the first real top fades to zero.
    const float fade = EXP(top[side] - new_top);
    top[side] = new_top;
    weight[side] *= fade;
    UNROLL for (int i = 0; i < 8; i++) weight[side] += own.at[i] = EXP(own.at[i] - new_top);
    shares[side] = narrowed<T>(own);
    UNROLL for (int i = 0; i < VALUE_LOADS * 16; i++) sums[i / 16][i / 2 % 8].at[side * 2 + i % 2] *= fade;
  }

  UNROLL for (int v = 0; v < VALUE_LOADS; v++) {
    Eight values[8];
    UNROLL for (int token = 0; token < 8; token++) {
      const long slot = own_page + NEAREST(own_run + token) % PAGE;
      values[token] = STORED(slot, KV + kv_head, first_pack + v * 8 + line);
    }
    UNROLL for (int i = 0; i < 8; i++) {
      Eight column;
      UNROLL for (int token = 0; token < 8; token++) column.at[token] = values[token].at[i];
      sums[v][i] = tile_product(sums[v][i], shares[0], shares[1], column);
    }
  }
}

UNROLL for (int side = 0; side < 2; side++) {
  UNROLL for (int mask = 1; mask < 4; mask *= 2) weight[side] += LANE_XOR(weight[side], mask);
}
UNROLL for (int side = 0; side < 2; side++) {
  if (side * 8 + line >= rows) continue;
  const long own_span = bounds[first_row + side * 8 + line] + span;
  DEVICE float* to = partials + (own_span * QUERIES + head) * (SIZE + 2);
  UNROLL for (int i = 0; i < VALUE_LOADS * 16; i++) {
    to[slice * SLICE + i / 16 * 64 + part * 16 + i % 16] = sums[i / 16][i % 8].at[side * 2 + i / 8 % 2];
  }
  if (slice == 0 && part == 0) {
    to[SIZE] = top[side];
    to[SIZE + 1] = weight[side];
  }
}
#undef STORED
#undef NEAREST
