from django.apps import AppConfig


class CacheguardConfig(AppConfig):
    name = "cacheguard"
    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        from cacheguard.patches.install import install_early

        super().import_models()
        install_early()

    def ready(self) -> None:
        import cacheguard.backend.checks
        import cacheguard.checks
        import cacheguard.computed.checks
        import cacheguard.databases.checks  # noqa: F401
        from cacheguard.patches.install import install

        install(self)
