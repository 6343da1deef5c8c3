"""Fits the store into Django projects and into users' own Alembic environments."""
