site_name: aqworker
site_description: An asyncio-native task queue for Redis Streams, RabbitMQ, PostgreSQL and SQLite

nav:
  - Getting started:
      - Overview: index.md
      - tasks.md
      - values.md
      - declaring.md
      - synchronous.md
      - celery.md
  - How-to:
      - workflows.md
      - durable.md
      - streams.md
      - waiting.md
      - schedules.md
      - flow-control.md
      - limits.md
      - batches.md
      - revoking.md
      - applications.md
      - transactions.md
      - django.md
      - django-tasks.md
      - celery-serving.md
      - celery-calling.md
      - testing.md
      - recipes.md
  - Operating:
      - workers.md
      - logging.md
      - failures.md
      - dead-letters.md
      - brokers.md
      - postgres.md
      - deployment.md
      - control.md
      - history.md
      - dashboard.md
      - monitoring.md
      - events.md
  - Explanation:
      - guarantees.md
      - evidence.md
      - performance.md
      - architecture.md
      - internals.md
  - Reference:
      - api.md
      - Settings, commands and errors: reference.md
      - dashboard-api.md
      - formats.md
      - glossary.md
      - contributing.md

hooks:
  - docs/hooks/github_markdown.py
  - docs/hooks/api_reference.py
exclude_docs: /hooks/
not_in_nav: /repository/
watch: [README.md, src]

# With --strict, a page that is not in `nav` or a link that leads nowhere fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The theme would load its fonts from Google.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [assets/site.css]
extra:
  # Without a script of this name, the offline plugin would load one from a CDN.
  polyfills: [assets/iframe-worker.js]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - offline
  - search:
      separator: '[\s\-,:=\[\]()"/.]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            extensions: [docs/hooks/api_reference.py:InferAttributeTypes]
            heading_level: 3
            group_by_category: false
            line_length: 80
            merge_init_into_class: true
            overloads_only: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
