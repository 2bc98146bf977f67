"""Logs of times, states and actions, read from delimited text as spreadsheets and data loggers save it."""
