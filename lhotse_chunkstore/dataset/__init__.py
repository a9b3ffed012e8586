"""The input strategy for recipes: fast batches, with a fallback to the audio."""
