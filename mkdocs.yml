site_name: Trackway
site_description: From recorded robot and RL trajectories to a policy that acts.
strict: true
exclude_docs: /tools/
hooks: [docs/tools/site_hooks.py]
extra_css: [site.css]

theme:
  name: material
  font: false  # Otherwise every page would load fonts from Google.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light colours}

plugins:
  - search:
      # Also at dots, so that `load_policy` finds `trackway.load_policy`.
      separator: '[\s\-,:=()\[\]"`/.]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub does

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - First steps:
      - Home: index.md
      - Tutorial: tutorial.md
      - installing.md
      - glossary.md
      - limits.md
  - Guides:
      - Convert:
          - converting.md
          - formats.md
          - ros.md
          - lerobot.md
          - logs.md
          - own-format.md
          - tfds-build.md
          - scaling.md
          - indexing.md
      - Curate:
          - inspecting.md
          - findings.md
          - viewing.md
          - editing.md
          - exporting.md
      - Load and mix:
          - loading.md
          - mixing.md
          - rates.md
          - open-x.md
          - operations.md
          - statistics.md
          - images.md
          - episodes.md
          - buckets.md
          - feeds.md
      - Train your own model:
          - own-loop.md
          - own-model.md
          - layouts.md
          - switching.md
      - Train with Trackway:
          - training.md
          - cloning.md
          - pretrained.md
          - fine-tuning.md
          - planner.md
          - goals.md
          - skills.md
          - tracking.md
          - tracking-parts.md
          - gpus.md
          - extending.md
      - Run a policy:
          - policies.md
          - evaluating.md
          - recording.md
          - serving.md
  - Reference:
      - Python API: api.md
      - Command line: commands.md
      - loader-settings.md
      - training-settings.md
      - stored-data.md
      - caches.md
      - benchmarks.md
      - CHANGELOG.md
      - architecture.md
      - development.md
