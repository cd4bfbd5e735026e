"""Readers and writers of files. Each file format has a package or a module."""
