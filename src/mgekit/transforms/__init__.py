"""Graph-to-graph transforms: editing, legalization, simplification, optimization, quantization."""
