"""Bounded reads for status, metrics and the pages."""
