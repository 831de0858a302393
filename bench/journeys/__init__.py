"""What the benchmarks of real sites share: each system gets the same requests, and pages are compared."""
