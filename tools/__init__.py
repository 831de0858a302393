"""What runs the demo and the tests. None of it is part of the distribution."""
