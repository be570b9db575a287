"""The disk tier: pages that outlast their worker. docs/disk-cache.md describes it."""
