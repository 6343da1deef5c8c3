"""The pages that make, edit, delete and backfill schedules."""
