"""Network layers: normalization, pooling, softmax, attention and recurrence."""
