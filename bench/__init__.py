"""`make bench`: cacheguard beside the plain ORM and its peers. docs/benchmarks.md gives the method."""
