"""The code that worker processes run.

Workers also run in MegEngine's Python 3.10 and on older checkouts, so these modules use only
mgekit's public names. Each function imports its own libraries, so that a worker's time and memory
include no others. Arguments arrive as JSON, so paths are strings.
"""
