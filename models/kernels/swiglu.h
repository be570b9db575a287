// gated = silu(gate) * up. group_x is the row; each lane takes one pack of it.
using Packed = Pack<T, PACK>;
constexpr int PACKS = WIDTH / PACK;
const int pack = (group_y * WARPS + warp) * 32 + lane;
if (pack >= PACKS) return;

const DEVICE Packed* gates = (const DEVICE Packed*)gate_up + long(group_x) * 2 * PACKS;
const Packed gate = gates[pack], up = gates[PACKS + pack];
Packed result;
UNROLL for (int i = 0; i < PACK; i++) {
  const float x = float(gate.at[i]);
  const float growth = EXP(-MAX(x, -80.0f));  // Fast arithmetic must not meet an infinity.
  result.at[i] = T(x / (1.0f + growth) * float(up.at[i]));
}
((DEVICE Packed*)gated)[long(group_x) * PACKS + pack] = result;
