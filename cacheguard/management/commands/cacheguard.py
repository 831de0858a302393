from cacheguard.operations.command.main import Command

__all__ = ["Command"]
