"""One model request: dialect, retries, fallback and validation. It needs no run."""
