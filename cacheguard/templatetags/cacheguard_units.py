from cacheguard.operations.units import register

__all__ = ["register"]
