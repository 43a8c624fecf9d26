"""The benchmarks behind docs/performance.md. The scripts one folder up run them."""
