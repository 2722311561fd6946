site_name: celery-unique
site_description: Unique and debounced Celery tasks
docs_dir: pages
site_dir: site

theme:
  name: readthedocs

markdown_extensions:
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - choosing.md
  - How to:
      - django.md
      - flask.md
      - transactions.md
      - tenants.md
      - producers.md
      - idempotence.md
      - testing.md
      - custom-store.md
  - Operate:
      - stores.md
      - cli.md
      - monitoring.md
      - troubleshooting.md
  - Migrate:
      - migrating/celery-once.md
      - migrating/celery-singleton.md
      - migrating/laravel.md
  - Reference:
      - options.md
      - guarantees.md
      - how-it-works.md
      - performance.md
      - changelog.md
