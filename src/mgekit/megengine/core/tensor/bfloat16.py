"""The dtype `bfloat16`. It is apart from the others because its package is slow to import."""

from ml_dtypes import bfloat16 as bfloat16
