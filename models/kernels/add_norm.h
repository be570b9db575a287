// total = residual + update; normed = its RMS norm. One group for each row.
using Packed = Pack<T, PACK>;
constexpr int PACKS = WIDTH / PACK, TURNS = (PACKS + WARPS * 32 - 1) / (WARPS * 32);
const long row = long(group_x) * PACKS;
SHARED float warp_squares[WARPS];

Packed sums[TURNS];
float squares = 0.0f;
UNROLL for (int turn = 0; turn < TURNS; turn++) {
  const int pack = (turn * WARPS + warp) * 32 + lane;
  if (pack < PACKS) {
    const Packed a = ((const DEVICE Packed*)residual)[row + pack];
    const Packed b = ((const DEVICE Packed*)update)[row + pack];
    UNROLL for (int i = 0; i < PACK; i++) {
      sums[turn].at[i] = T(float(a.at[i]) + float(b.at[i]));
      squares += float(sums[turn].at[i]) * float(sums[turn].at[i]);
    }
    ((DEVICE Packed*)total)[row + pack] = sums[turn];
  }
}

squares = LANE_SUM(squares);
if (lane == 0) warp_squares[warp] = squares;
BARRIER();
squares = 0.0f;
UNROLL for (int other = 0; other < WARPS; other++) squares += warp_squares[other];
const float scale = RSQRT(squares / WIDTH + EPSILON);

UNROLL for (int turn = 0; turn < TURNS; turn++) {
  const int pack = (turn * WARPS + warp) * 32 + lane;
  if (pack < PACKS) {
    Packed result = ((const DEVICE Packed*)weight)[pack];
    UNROLL for (int i = 0; i < PACK; i++) {
      result.at[i] = T(float(sums[turn].at[i]) * scale * float(result.at[i]));
    }
    ((DEVICE Packed*)normed)[row + pack] = result;
  }
}
