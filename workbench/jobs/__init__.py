"""What runs in a worker. Each job's `job.py` is its entry, which a caller imports with no torch."""
