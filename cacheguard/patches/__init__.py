"""Every change that cacheguard makes to Django. Only the app's config imports this package."""
