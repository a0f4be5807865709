"""What people ask and do, for both the commands and the pages: search, stories, retry, cancel and erase."""
