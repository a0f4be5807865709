"""Many rows for one person, sent as one mail. It meets the processor in `_merge_digests`, before any claim."""
