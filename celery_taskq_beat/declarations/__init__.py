"""The schedules that code declares, and how they reach the store."""
