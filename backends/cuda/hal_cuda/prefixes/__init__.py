"""`find_prefixes`."""
