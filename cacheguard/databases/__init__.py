"""Each database: who it is, its sessions, its triggers and records, and their audit."""
