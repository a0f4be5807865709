"""One file for each provider. It turns an event into reports, and checks a signature if the provider makes one."""
