"""The installed app's one table."""

from django.db import models


class UnsentTask(models.Model):
    """A task of `django.tasks`, from its enqueue in a transaction until the broker has it."""

    id = models.BigAutoField(primary_key=True)
    namespace = models.CharField(max_length=40)
    job_id = models.CharField(max_length=64, db_index=True)
    queue = models.CharField(max_length=200)
    track = models.CharField(max_length=40)
    message = models.BinaryField()
    eta = models.FloatField(null=True)
    """When the task may start, as a Unix time."""
    held_until = models.FloatField(null=True)
    """The Unix time before which no worker takes the row. Null until a worker has noticed it."""
    taken_by = models.CharField(max_length=32, null=True)
    """A random token of the latest worker to take the row."""

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.job_id
