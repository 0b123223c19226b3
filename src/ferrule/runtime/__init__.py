"""The agent loop and its rules. It performs no I/O except through an executor."""
