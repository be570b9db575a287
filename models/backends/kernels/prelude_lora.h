// The update of the adapter in a row's slot: x times `lora_a` (shrink), times `lora_b` (expand).
// group_x is the row. Waiting for memory is most of the cost, so each lane starts many loads at once.
#define LORA_RANKS 32  // A block: shrunk between two barriers.
#define LORA_LINES 16  // The ranks that a group loads together.
#define LORA_DEPTH 8   // The packs of a rank that a lane loads together.

// Loops over the ranks that reach a tile of the outputs. It is alike for a whole group.
#define EACH_LORA_BLOCK(tile)                                                       \
  SHARED float lora_low[LORA_RANKS];                                                \
  const int span = 2 * (slots[group_x] * LORA_TILES + (tile));                      \
  const int end_rank = spans[span + 1];                                             \
  for (int first_rank = spans[span]; first_rank < end_rank; first_rank += LORA_RANKS)

#define EACH_LORA_LINES \
  for (int first_line = 0; first_line < LORA_RANKS && first_rank + first_line < end_rank; first_line += LORA_LINES)

// Past the adapter's last rank, the last is read again and counts for nothing.
#define LORA_RANK(r) long(first_rank + (r) < end_rank ? first_rank + (r) : end_rank - 1)

#define EACH_LORA_PLACE                                                             \
  UNROLL for (int d = 0, place = first; d < LORA_DEPTH; d++, place += 32)           \
    if (LORA_PACKS % (32 * LORA_DEPTH) == 0 || place < LORA_PACKS)

// Fills `lora_low` with the block's products. Each warp has its own ranks, and all must take part.
#define LORA_SHRINK()                                                               \
  using LoraPacked = Pack<T, LORA_PACK>;                                            \
  constexpr int LORA_PACKS = LORA_INPUTS / LORA_PACK, OWN = LORA_LINES / WARPS;     \
  BARRIER();                                                                        \
  EACH_LORA_LINES {                                                                 \
    const int own = first_line + warp * OWN;                                        \
    float parts[OWN][2] = {};                                                       \
    for (int first = lane; first < LORA_PACKS; first += 32 * LORA_DEPTH) {          \
      LoraPacked lines[LORA_DEPTH][OWN];                                            \
      EACH_LORA_PLACE {                                                             \
        UNROLL for (int r = 0; r < OWN; r++) {                                      \
          lines[d][r] = ((const DEVICE LoraPacked*)lora_a)[LORA_RANK(own + r) * LORA_PACKS + place]; \
        }                                                                           \
      }                                                                             \
      EACH_LORA_PLACE {                                                             \
        const LoraPacked given = ((const DEVICE LoraPacked*)lora_x)[long(group_x) * LORA_PACKS + place]; \
        UNROLL for (int r = 0; r < OWN; r++) {                                      \
          UNROLL for (int i = 0; i < LORA_PACK; i++) {                              \
            parts[r][i % 2] += float(given.at[i]) * float(lines[d][r].at[i]);       \
          }                                                                         \
        }                                                                           \
      }                                                                             \
    }                                                                               \
    UNROLL for (int r = 0; r < OWN; r++) {                                          \
      const float sum = LANE_SUM(parts[r][0] + parts[r][1]);                        \
      if (lane == 0) lora_low[own + r] = first_rank + own + r < end_rank ? sum : 0.0f; \
    }                                                                               \
  }                                                                                 \
  BARRIER();

// Adds to `sums`, PACK floats, the lines' update of one pack of the outputs, of which a row has `packs`.
#define LORA_EXPAND(sums, pack, packs)                                              \
  UNROLL for (int r = 0; r < LORA_LINES; r++) {                                     \
    const Pack<T, PACK> line = ((const DEVICE Pack<T, PACK>*)lora_b)[LORA_RANK(first_line + r) * (packs) + (pack)]; \
    UNROLL for (int i = 0; i < PACK; i++) sums[i] += lora_low[first_line + r] * float(line.at[i]); \
  }
