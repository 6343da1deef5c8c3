"""Turns the `Activity` of beats and calls into log lines, signals, spans and metrics."""
