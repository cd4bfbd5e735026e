"""The back ends that execute the lowered IR."""
