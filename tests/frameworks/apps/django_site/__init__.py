"""A Django project with django-celery-beat and django-celery-results, set up by its environment."""
