"""Loops, branches, callbacks, state, pass-through operators and gradient hints."""
