"""`notifyd erase`: removing a person from the tables."""
