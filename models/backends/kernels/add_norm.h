// total = (residual + update, perhaps normed) * factor; normed = its RMS norm. A group for each row.
using Packed = Pack<T, PACK>;
constexpr int PACKS = WIDTH / PACK, ITERS = (PACKS + WARPS * 32 - 1) / (WARPS * 32);
const long row = long(group_x) * PACKS;
#define EACH_PACK                                                               \
  UNROLL for (int iter = 0, pack = warp * 32 + lane; iter < ITERS; iter++, pack += WARPS * 32) \
    if (pack < PACKS)

Packed held[ITERS];
EACH_PACK held[iter] = ((const DEVICE Packed*)update)[row + pack];

#ifdef HAS_LORA_A
// The update is a product that still lacks each row's adapter.
float sums[ITERS][PACK] = {};
EACH_LORA_BLOCK(0) {
  LORA_SHRINK();
  EACH_LORA_LINES {
    // Without a branch, so that all the loads start together.
    UNROLL for (int iter = 0, pack = warp * 32 + lane; iter < ITERS; iter++, pack += WARPS * 32) {
      LORA_EXPAND(sums[iter], pack < PACKS ? pack : PACKS - 1, PACKS);
    }
  }
}
EACH_PACK {
  UNROLL for (int i = 0; i < PACK; i++) held[iter].at[i] = T(float(held[iter].at[i]) + sums[iter][i]);
}
#endif

#ifdef HAS_UPDATE_WEIGHT
SHARED float update_scratch[WARPS];
float update_squares = 0.0f;
EACH_PACK {
  UNROLL for (int i = 0; i < PACK; i++) {
    update_squares += float(held[iter].at[i]) * float(held[iter].at[i]);
  }
}
GROUP_SUM(update_squares, update_scratch);
const float update_scale = RSQRT(update_squares / WIDTH + UPDATE_EPSILON);
#endif

SHARED float scratch[WARPS];
float squares = 0.0f;
EACH_PACK {
  const Packed before = ((const DEVICE Packed*)residual)[row + pack];
  UNROLL for (int i = 0; i < PACK; i++) {
    float sum = float(held[iter].at[i]);
#ifdef HAS_UPDATE_WEIGHT
    sum *= update_scale * float(update_weight[pack * PACK + i]);
#endif
    sum += float(before.at[i]);
#ifdef HAS_FACTOR
    sum *= factor[0];
#endif
    held[iter].at[i] = T(sum);
    squares += float(held[iter].at[i]) * float(held[iter].at[i]);
  }
  ((DEVICE Packed*)total)[row + pack] = held[iter];
}
GROUP_SUM(squares, scratch);
const float scale = RSQRT(squares / WIDTH + EPSILON);

EACH_PACK {
  Packed result = ((const DEVICE Packed*)weight)[pack];
  UNROLL for (int i = 0; i < PACK; i++) {
    result.at[i] = T(float(held[iter].at[i]) * scale * float(result.at[i]));
  }
  ((DEVICE Packed*)normed)[row + pack] = result;
}
#undef EACH_PACK
