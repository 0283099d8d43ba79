site_name: alf_lite
site_dir: build/site
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: source/
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            filters: ["!^_"]
nav:
  - Home: index.md
  - tutorial.md
  - Using it:
      - python.md
      - algorithms.md
      - confs.md
      - environments.md
      - simulators.md
      - run-folder.md
      - play.md
      - trust.md
  - More ways to learn:
      - replay.md
      - trajectories.md
      - offline.md
      - planning.md
      - multi-agent.md
      - tuning.md
  - Speed and scale:
      - compiling.md
      - gpu.md
      - scale-out.md
      - remote-environments.md
  - Background:
      - results.md
      - migrating.md
      - architecture.md
      - contributing.md
      - changelog.md
      - reference.md
