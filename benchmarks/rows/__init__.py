"""The workloads of the benchmark suite, each with its baselines and a way to tell that they agree."""
