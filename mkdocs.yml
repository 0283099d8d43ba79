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
  - Everyday use:
      - default-agent.md
      - teaching.md
      - motion.md
      - diagnosing.md
      - comparing.md
      - concepts.md
      - python.md
      - confs.md
      - environments.md
      - simulators.md
      - networks.md
  - Algorithms:
      - algorithms.md
      - on-policy.md
      - off-policy.md
      - offline.md
      - model-based.md
      - multi-agent.md
      - replay.md
      - tuning.md
  - Your own algorithm:
      - extending.md
      - custom-algorithms.md
  - What a run leaves behind:
      - run-folder.md
      - play.md
      - trajectories.md
      - trust.md
  - Speed and scale:
      - compiling.md
      - tensor-tasks.md
      - gpu.md
      - scale-out.md
      - remote-environments.md
  - Background:
      - results.md
      - teaching-results.md
      - migrating.md
      - architecture.md
      - contributing.md
      - changelog.md
      - reference.md
