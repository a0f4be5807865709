"""From a claimed row to its record: prepare the mail, send it, and write the result."""
