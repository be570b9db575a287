"""The paged cache: who owns each page, which prefixes are known, and the bytes themselves."""
