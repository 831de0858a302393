"""The dashboard in the admin."""

from cacheguard.operations.dashboard.views import install

__all__ = ["install"]
