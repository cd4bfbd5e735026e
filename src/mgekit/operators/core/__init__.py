"""Sources, arithmetic, casts, shapes and reductions, on which the other families depend."""
