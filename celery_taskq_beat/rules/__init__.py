"""Pure rules: no database, broker or clock. Time is an argument."""
