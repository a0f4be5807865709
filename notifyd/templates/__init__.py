"""Rendering a mail's subject and bodies from Jinja files."""
