"""notifyd against its targets and its peers. docs/performance.md has the method and the figures."""
