"""What the workers run. Nothing here depends on which cache is installed, unless it says so."""
