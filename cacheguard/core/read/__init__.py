"""Reading through the tiers, and protecting the database on a miss."""
