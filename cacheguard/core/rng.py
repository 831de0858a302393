"""A generator of our own: a read neither shifts a project's seeded sequence nor is steered by it."""

import os
from random import Random

_generator = Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_generator.seed)

random = _generator.random
choice = _generator.choice
