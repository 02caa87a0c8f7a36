"""Schemas, tables, libraries and the call path. It knows no particular operator."""
