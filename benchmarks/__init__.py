"""Speed and memory: `compare` beside Trainer and TRL, and `scale` for how costs grow. See docs/benchmarks.md."""
