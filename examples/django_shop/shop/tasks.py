from celery import shared_task
from django.apps import apps

from celery_unique import UniqueTask


# "processing": saves made before the run share it, and one made during it gets another run.
@shared_task(base=UniqueTask, unique_until="processing")
def reindex(product_id):
    products = apps.get_model("shop.Product").objects.filter(pk=product_id)
    for product in products:
        terms = " ".join(sorted(set(product.name.lower().split())))
        products.update(search_terms=terms)  # Unlike `save`, this does not call the task again.
        print(f"Indexed product {product_id}: {terms}")
