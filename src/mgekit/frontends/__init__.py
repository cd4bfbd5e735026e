"""Importers of other graph formats."""
