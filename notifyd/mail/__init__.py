"""From a row's content to the bytes of a mail. No I/O."""
