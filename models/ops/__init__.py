"""The operations that layers call, in their plain, CPU and fused versions."""
