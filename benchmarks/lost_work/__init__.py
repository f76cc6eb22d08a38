"""What upgrading a busy fleet costs: `python -m benchmarks.lost_work [TRACE.csv]`."""
