"""Rows, columns and addresses."""
