// A product plus each row's adapter, and then any activation. group_x is the row, and
// each lane takes one pack of it. Every group repeats the row's shrink, which saves a launch.
using Packed = Pack<T, PACK>;
constexpr int PACKS = WIDTH / PACK, SIDES = GATED ? 2 : 1;
const int pack = (group_y * WARPS + warp) * 32 + lane;
const int loaded = pack < PACKS ? pack : PACKS - 1;  // Spare lanes stay for the shrink.

Packed product[SIDES];
UNROLL for (int side = 0; side < SIDES; side++) {
  product[side] = ((const DEVICE Packed*)base)[(long(group_x) * SIDES + side) * PACKS + loaded];
}
float sums[2][PACK] = {};
EACH_LORA_BLOCK(LORA_TILES > 1 ? group_y * WARPS * 32 * PACK / TILE_COLUMNS : 0) {
  LORA_SHRINK();
  EACH_LORA_LINES {
    UNROLL for (int side = 0; side < SIDES; side++) {
      LORA_EXPAND(sums[side], side * PACKS + loaded, SIDES * PACKS);
    }
  }
}
if (pack >= PACKS) return;

Packed result;
UNROLL for (int i = 0; i < PACK; i++) {
  result.at[i] = T(float(product[0].at[i]) + sums[0][i]);
  if (SQUARES) result.at[i] = T(SQUARED(float(result.at[i])));
  if (GATED) {
    const float up = float(T(float(product[SIDES - 1].at[i]) + sums[1][i]));
    result.at[i] = T(ACTIVATED(float(result.at[i]), up));
  }
}
((DEVICE Packed*)adapted)[long(group_x) * PACKS + pack] = result;
