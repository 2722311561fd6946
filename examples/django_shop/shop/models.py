from django.db import models
from django.db.models.signals import post_save
from django.dispatch import receiver

from shop.tasks import reindex


class Product(models.Model):
    name = models.CharField(max_length=200)
    search_terms = models.TextField(default="")  # Stands in for a search engine.


@receiver(post_save, sender=Product)
def reindex_on_save(instance, **_):
    reindex.delay_on_commit(instance.pk)
