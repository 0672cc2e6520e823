from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="UnsentTask",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("namespace", models.CharField(max_length=40)),
                ("job_id", models.CharField(db_index=True, max_length=64)),
                ("queue", models.CharField(max_length=200)),
                ("track", models.CharField(max_length=40)),
                ("message", models.BinaryField()),
                ("eta", models.FloatField(null=True)),
                ("held_until", models.FloatField(null=True)),
                ("taken_by", models.CharField(max_length=32, null=True)),
            ],
            options={"default_permissions": ()},
        ),
    )
