"""The local tier: values in this process's memory, and what keeps them fresh."""
