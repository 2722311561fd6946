"""A shop that re-indexes a product whenever it is saved. From this folder, with Redis running:

    python manage.py migrate
    celery -A shop worker
    python manage.py shell -c "Product.objects.create(name='Desk lamp')"

`REDIS_URL` and `SHOP_DATABASE` override the defaults in `shop/settings.py`.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
