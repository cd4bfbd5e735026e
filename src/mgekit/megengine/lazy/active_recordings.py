"""The recordings that are active on any thread, since traced code may pass tensors to others."""

from typing import TYPE_CHECKING

from mgekit.graph.nodes import Var

if TYPE_CHECKING:
    from mgekit.megengine.lazy.recording import Recording

active_recordings: list[Recording] = []


def find_recording(var: Var) -> Recording | None:
    """Return the active recording on whose inputs `var` depends, if there is one."""
    for recording in active_recordings.copy():
        if recording.depends_on_inputs(var):
            return recording
    return None
