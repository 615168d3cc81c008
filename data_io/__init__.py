"""Where examples come from: formats, sources, the order, and the input pipeline."""
