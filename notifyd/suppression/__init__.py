"""Who must not be mailed, and the link by which people say so."""
