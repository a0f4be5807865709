"""Operators' work, shared by the commands and the pages: search, a mail's history, retry, cancel and erase."""
