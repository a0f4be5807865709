"""Mail that is written from Jinja files. It meets the processor in `prepare`."""
