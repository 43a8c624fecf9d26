"""Run the real scheduler over a simulated device, to predict latency and throughput under load."""
