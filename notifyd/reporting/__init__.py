"""What the commands and the pages both say: a mail's story, the state of the queue, and why mail waits."""
