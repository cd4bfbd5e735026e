"""Operators on images: resizing, warping, colours and regions of interest."""
