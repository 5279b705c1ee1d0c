site_name: Verglas
site_dir: build/site
strict: true
# The site then also opens from the disk.
use_directory_urls: false
hooks: [scripts/site_pages.py]

extra:
  modules:
    - verglas.torch
    - verglas.jax
    - verglas.integrations.transformers
    - verglas.compat.fla
    - verglas.compat.causal_conv1d
    - verglas.compat.mamba_ssm
    - verglas.compat.cudnn
    - verglas

validation:
  nav:
    omitted_files: ignore
  links:
    anchors: warn
    unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3

extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # The extension is read from its stub.
            allow_inspection: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            separate_signature: true
            show_signature_annotations: true
            show_if_no_docstring: true
            show_source: false
            show_root_toc_entry: false
            filters: ["!^_"]
            merge_init_into_class: true
            line_length: 88
