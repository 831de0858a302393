from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("shop", "0002_reviews_and_offers")]

    operations = [
        migrations.AddField(
            model_name="review",
            name="token",
            field=models.UUIDField(editable=False, null=True, unique=True),
        ),
    ]
