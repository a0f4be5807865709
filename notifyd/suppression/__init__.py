"""Who must not be mailed, and the link by which people say so. Both meet the processor in `prepare`."""
