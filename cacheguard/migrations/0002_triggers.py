from django.db import migrations, models


class Migration(migrations.Migration):
    """Replaces the record table, so that a process of the previous release stops serving by itself.

    Its pending records are covered: the first audit invalidates every table that has no watch yet.
    """

    dependencies = [("cacheguard", "0001_initial")]

    operations = [
        migrations.DeleteModel("Dashboard"),
        migrations.DeleteModel("Record"),
        migrations.CreateModel(
            name="Record",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("root", models.CharField(max_length=128)),
                ("layout", models.CharField(max_length=12)),
                ("payload", models.TextField(null=True)),
                ("origin", models.BigIntegerField(null=True)),
            ],
            options={"db_table": "cacheguard_change", "default_permissions": ()},
            managers=[("exported", models.Manager())],
        ),
        migrations.CreateModel(
            name="Watch",
            fields=[
                ("name", models.CharField(max_length=128, primary_key=True, serialize=False)),
                ("root", models.CharField(max_length=128)),
                ("cache_id", models.BigIntegerField()),
                ("claimed_at", models.BigIntegerField()),
                ("accepts_marks", models.BooleanField()),
                ("fingerprint", models.CharField(max_length=12)),
            ],
            options={"default_permissions": ()},
        ),
        migrations.CreateModel(
            name="Dashboard",
            fields=[],
            options={
                "verbose_name": "dashboard",
                "verbose_name_plural": "dashboard",
                "permissions": [
                    ("view_dashboard", "Can view the cache's dashboard"),
                    ("operate_cache", "Can warm, pin and invalidate the cache"),
                ],
                "proxy": True,
                "default_permissions": (),
            },
            bases=("cacheguard.record",),
        ),
    ]
