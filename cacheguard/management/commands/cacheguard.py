from cacheguard.operations.command import Command

__all__ = ["Command"]
