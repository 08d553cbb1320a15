"""Makes every decision between an extracted term and a tile program. `search/backends.py` calls it."""
