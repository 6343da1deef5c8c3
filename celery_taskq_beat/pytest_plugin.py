"""The `taskq_beat` fixture. Every pytest run loads this module, so it imports lazily."""
