import os

from hypothesis import settings

settings.register_profile(
    "treadle",
    derandomize="FUZZ_SEED" not in os.environ,
    max_examples=60 * int(os.environ.get("FUZZ_SCALE", "1")),
    deadline=None,
    database=None,
)
settings.load_profile("treadle")
