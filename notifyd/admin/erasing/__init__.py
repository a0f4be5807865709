"""`notifyd erase`: taking a person out of the tables."""
