"""Makes every random op depend on the example and the seed, and not on the hardware."""
