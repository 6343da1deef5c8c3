"""Turns reports into log lines, signals, spans and metrics."""
