"""Sending through a provider's HTTPS API. Each provider has one file, which is imported only when it is used."""
