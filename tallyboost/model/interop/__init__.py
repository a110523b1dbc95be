"""Exports to other libraries' formats."""
