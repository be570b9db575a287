from hypothesis import settings

# `pytest --hypothesis-profile fuzz` tries new inputs, and many more of them.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("fuzz", derandomize=False, deadline=None, max_examples=10_000)
settings.load_profile("seeded")
