"""What reusing output would save, for the advice."""
